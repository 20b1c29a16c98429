"""The scan made of torch ops, for devices without our kernels. It takes what `blocks.floats_of` gives.

It rests on L2 norms: torch fuses them over many tensors, and a sum keeps a NaN on every device, where a maximum need
not. A finite norm shows that every square is finite. Only an infinite one leaves a doubt, and takes a second look.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from gradguard._torch import inside_func_transform, norms_of
from gradguard.ops import backends, blocks

# As in csrc/spans.h.
_LEAST_HUGE = {torch.bfloat16: 2.0**65, torch.float32: 2.0**65, torch.float64: 2.0**513}

# Short vectors of one length are stacked, and measured in one call. Both numbers count elements.
_SHORT = 4096
_MOST_JOINED = 1 << 18


def scan(tensors: list[Tensor], modest: bool) -> bool:
    """Whether all values are finite, and with `modest` also not huge."""
    return passes(tensors, norms(tensors), modest)


def passes(tensors: list[Tensor], l2_norms: list[float], modest: bool) -> bool:
    """The verdict of `scan`, for tensors whose norms are already known."""
    if any(map(math.isnan, l2_norms)):
        return False
    doubtful = [tensor for tensor, norm in zip(tensors, l2_norms, strict=True) if norm == math.inf]
    limits = [_LEAST_HUGE.get(tensor.dtype, math.inf) if modest else math.inf for tensor in doubtful]
    return all(peak < limit for peak, limit in zip(norms(doubtful, math.inf), limits, strict=True))


def norms(tensors: list[Tensor], order: float = 2) -> list[float]:
    """Each tensor's norm, summed in float32, or in float64 for tensors of that type. One wait for each device."""
    found = [0.0] * len(tensors)
    transformed = inside_func_transform()
    room = _MOST_JOINED

    # One tensor of another dtype, or with gaps, would make torch take its whole group one by one.
    groups: dict[torch.device, dict[tuple[torch.dtype, bool, int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, tensor in enumerate(tensors):
        if blocks.is_plain(tensor) and not transformed:
            # Biases and statistics are most of a model's tensors, and MPS, which fuses no norms, launches one for each.
            is_short = tensor.dim() == 1 and 0 < len(tensor) <= min(_SHORT, room) and tensor.itemsize > 1
            short_length = len(tensor) if is_short else 0
            room -= short_length
            groups[tensor.device][tensor.dtype, tensor.is_contiguous(), short_length].append(index)
        else:  # a wrapper may not mix with other tensors
            found[index] = _norm(tensor, order).item()

    for device, alike in groups.items():
        if device.type == "cuda":
            backends.warn_if_cuda_kernels_are_missing()
        stacks = [
            _stacked_norms([tensors[index] for index in indices], order, are_short=length > 0)
            for (_, _, length), indices in alike.items()
        ]
        values = (torch.cat(stacks) if len(stacks) > 1 else stacks[0]).tolist()
        in_order = (index for indices in alike.values() for index in indices)
        for index, value in zip(in_order, values, strict=True):
            found[index] = value
    return found


def _stacked_norms(alike: list[Tensor], order: float, are_short: bool) -> Tensor:
    if are_short:
        return torch.linalg.vector_norm(torch.stack(alike), order, dim=1, dtype=_summed_in(alike[0]))
    return torch.stack(list(_norms(alike, order)))


def _norms(alike: list[Tensor], order: float) -> Sequence[Tensor]:
    if alike[0].itemsize == 1:
        return [_norm(tensor, order) for tensor in alike]
    return norms_of(alike, order, _summed_in(alike[0]))


def _norm(tensor: Tensor, order: float) -> Tensor:
    if tensor.itemsize == 1:  # torch cannot reduce float8
        tensor = torch.stack([_norm(piece.float(), order) for piece in blocks.pieces(tensor)])
    return torch.linalg.vector_norm(tensor, order, dtype=_summed_in(tensor))


def _summed_in(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
