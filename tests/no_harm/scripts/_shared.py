"""How each script starts and ends, so that two runs of it can be compared by what they print."""

import hashlib
import random

import numpy as np
import torch


def seed(value=0):
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def digest(*things):
    """Prints a hash of each model, optimizer or tensor, and of each random stream."""
    for thing in things:
        print("digest", type(thing).__name__, hashed(thing))
    print("digest random", *map(hashed, (torch.get_rng_state(), np.random.get_state(), random.getstate())), flush=True)


def hashed(thing):
    return hashlib.sha256(repr(contents(thing)).encode()).hexdigest()[:16]


def contents(thing):
    """Nested lists of exact values. A model's include its gradients and the buffers that it does not save."""
    if isinstance(thing, torch.nn.Module):
        gradients = [weight.grad for weight in thing.parameters()]
        return contents([thing.state_dict(), dict(thing.named_buffers()), gradients, thing.training])
    if hasattr(thing, "state_dict"):
        return contents(thing.state_dict())
    if isinstance(thing, torch.Tensor):
        return [thing.dtype, thing.detach().to_dense().tolist()]
    if isinstance(thing, np.ndarray):
        return thing.tolist()
    if isinstance(thing, dict):
        return contents(list(thing.items()))
    if isinstance(thing, list | tuple):
        return [contents(each) for each in thing]
    return thing
