"""The finite scan with a lower bar, at the same cost, and with each tensor's norm if wanted."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradguard._torch import without_dispatch_modes
from gradguard.ops import backends, blocks, finite, torch_scan


def all_modest(tensors: list[Tensor | None]) -> bool:
    """Like `all_finite`, but also refuses a value whose square overflows: from 2 ** 65 on, or 2 ** 513 in float64."""
    return finite.scan(tensors, True)


def scan_with_sizes(tensors: list[Tensor | None]) -> tuple[bool, list[float]]:
    """What `all_modest` says, and each tensor's L2 norm, from one reading of memory and one wait for each device.

    The norm is 0.0 for `None` and for integers. Squares are summed in float32 unless the tensor is float64, so values
    under 1e-22 or so count as zero. Where that sum overflows on an accelerator, the norm is infinite.
    """
    is_modest, norms, unread = backends.cpu.measure_on_host(tensors, backends.TENSOR_ACCESS, torch.get_num_threads())
    if unread:
        with without_dispatch_modes():
            others_are_modest, others = _measure_elsewhere([tensors[index] for index in unread])
        is_modest &= others_are_modest
        for index, norm in zip(unread, others, strict=True):
            norms[index] = norm
    return is_modest, norms


def _measure_elsewhere(tensors: list[Tensor]) -> tuple[bool, list[float]]:
    """Measure what the CPU's kernel could not read as it lay. If a device is full, it goes by pieces on the host."""
    try:
        return _measure(tensors)
    except RuntimeError as error:
        if not backends.ran_out_of_memory(error):
            raise
    by_piece = [[_measure([piece]) for piece in blocks.pieces_on_host(tensor)] for tensor in tensors]
    is_modest = all(verdict for measures in by_piece for verdict, _ in measures)
    return is_modest, [math.hypot(*(norm for _, (norm,) in measures)) for measures in by_piece]


def _measure(tensors: list[Tensor]) -> tuple[bool, list[float]]:
    values = list(map(blocks.floats_of, tensors))
    is_modest, norms, unread = backends.cpu.measure_on_host(values, backends.TENSOR_ACCESS, torch.get_num_threads())
    others = [values[index] for index in unread]
    found = torch_scan.norms(others)
    for index, norm in zip(unread, found, strict=True):
        norms[index] = norm
    return is_modest and torch_scan.passes(others, found, True), norms
