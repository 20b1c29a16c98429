"""The state of DDP's communication hooks. PowerSGD's carries each step's error, and so a NaN, into the next."""

from __future__ import annotations

import copy
import gc
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradguard import _torch
from gradguard.tensors import kept, mapped


def hook_states_of(model: nn.Module) -> list[Any]:
    """The states of the hooks on this model's DDP wrappers."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    weights = set(map(id, model.parameters()))
    # A module does not know its wrapper, so this looks through all objects.
    wrappers = (value for value in gc.get_objects() if issubclass(type(value), DistributedDataParallel))
    built = (wrapper for wrapper in wrappers if "_modules" in vars(wrapper))
    own = (wrapper for wrapper in built if not weights.isdisjoint(map(id, wrapper.parameters())))
    return [state for wrapper in own for state in _torch.comm_hook_states(wrapper) if _attributes_of(state)]


class SavedHookState:
    """One hook's attributes, with copies of the tensors and random generators among them."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._attributes = mapped(_copied, _attributes_of(state))
        self.key = id(state)
        self.stamp = object()

    def restore(self) -> None:
        for name, value in mapped(_copied, self._attributes).items():
            setattr(self._state, name, value)


def _attributes_of(state: Any) -> dict[str, Any]:
    """Those in its `__dict__` or its slots. A process group, which is all the state that most hooks have, has none."""
    names = [*getattr(state, "__dict__", ()), *getattr(type(state), "__slots__", ())]
    return {name: getattr(state, name) for name in names if hasattr(state, name)}


def _copied(value: Any) -> Any:
    if type(value) is Tensor:
        return kept(value)
    return copy.deepcopy(value) if isinstance(value, np.random.RandomState | np.random.Generator) else value
