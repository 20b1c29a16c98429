"""Find numbers of the wrong size for their type or their layer: an `eps` that vanishes, or unscaled input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from gradguard._torch import local_part
from gradguard.ops import all_finite
from gradguard.state.batches import named_tensors
from gradguard.tensors import is_dense_float

_LEAST_UNSCALED = 1e4


def vanished_eps(optimizers: Iterable[Optimizer]) -> str | None:
    """Advice, if an optimizer has spoiled weights in whose type its `eps` is zero."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            eps = group.get("eps")
            if not (isinstance(eps, float) and eps):
                continue
            halves = [local_part(weight) for weight in group["params"] if weight.dtype == torch.float16]
            vanishes = not torch.tensor(eps, dtype=torch.float16, device="cpu")
            if vanishes and not all_finite(halves):
                return (
                    f"{type(optimizer).__name__}'s `eps` of {eps:g} is zero in float16, so its update divides "
                    "by zero: keep the weights in float32 under autocast, use bfloat16, or set `eps=1e-4`"
                )
    return None


def unscaled_input(batches: list[Any]) -> str:
    """Names the batch's largest values, if they are far from the size that layers expect."""
    peak, path = max(_peaks(batches), default=(0.0, ""))
    return f"{path or 'the batch'} holds values up to {peak:.3g}" if peak >= _LEAST_UNSCALED else ""


def _peaks(batches: list[Any]) -> Iterator[tuple[float, str]]:
    """The largest magnitude in each finite float tensor, with the tensor's path in its batch."""
    for batch in batches:
        for path, tensor in named_tensors(batch):
            if is_dense_float(tensor) and tensor.numel() and not tensor.is_complex() and all_finite(tensor):
                least, most = (bound.item() for bound in tensor.detach().aminmax())
                if most:  # zeros beside large negative values are a mask
                    yield max(most, -least), path
