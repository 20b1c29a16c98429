"""Scan tensors, so that a scan which fails neither lets a NaN pass nor costs a healthy step."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from gradguard.ops import all_finite
from gradguard.ops.magnitude import scan_with_sizes
from gradguard.records.errors import warn_of

LEAST_HUGE = 2.0**64
"""The least value whose square float32 cannot hold."""


def scan(tensors: list[Tensor | None]) -> tuple[bool, list[float]]:
    """Whether no value is huge, and each tensor's norm. It waits for the device once."""
    try:
        return scan_with_sizes(tensors)
    except Exception:  # a closer look follows
        return False, []


def are_finite(tensors: Iterable[Tensor | None]) -> bool:
    """The closer look."""
    given = [tensor for tensor in tensors if tensor is not None]
    try:
        return all_finite(given)
    except Exception as error:
        warn_of(f"its scan failed, so a slow one is used: {error!r}")
        return all(tensor.detach().cpu().to_dense().isfinite().all() for tensor in given)
