"""The perspective divide."""

from __future__ import annotations

import torch
from torch import Tensor

from gradguard.ops import backends, checks
from gradguard.ops.fused import FusedOp

_NAME = "convert_points_from_homogeneous"
_KERNEL = 6  # `Conversion::kFromHomogeneous` in csrc/kernels.h
_NATIVE_WIDTHS = (3, 4)


def convert_points_from_homogeneous(points: Tensor, eps: float = 1e-8) -> Tensor:
    """Points (*, N, D) divided by their last coordinate z, as (*, N, D - 1). Where |z| <= eps, they are not divided.

    `where(z.abs() > eps, 1 / z, 1)` has a NaN gradient at z = 0, and `1 / (z + eps)` is biased everywhere.
    """
    checks.require_floats(_NAME, "points", points)
    _result_shape(points, eps)  # for its checks, which the twin does not make
    divide = DIVIDE if points.shape[-1] in _NATIVE_WIDTHS else from_homogeneous_in_torch
    return checks.cast(divide(checks.widened(points, points.dtype), eps), points.dtype)


def from_homogeneous_in_torch(points: Tensor, eps: float) -> Tensor:
    """The pure-torch twin of `convert_points_from_homogeneous`."""
    last = points[..., -1:]
    return points[..., :-1] / torch.where(last.abs() > eps, last, 1)


def _result_shape(points: Tensor, eps: float) -> tuple[int, ...]:
    shape = points.shape
    if len(shape) < 2 or shape[-1] == 0:
        raise checks.wrong_shape(_NAME, "points", "(*, N, D)", points)
    return (*shape[:-1], shape[-1] - 1)


def _run(cotangent: Tensor | None, outputs: list[Tensor | None], points: Tensor, eps: float) -> None:
    width = points.shape[-1]
    arrays = backends.addresses(points, cotangent, *outputs)
    backends.launch("convert", points.device, points.itemsize, _KERNEL, points.numel() // width, width, eps, arrays)


DIVIDE = FusedOp(
    "from_homogeneous",
    floats=["points"],
    options="float eps",
    shape=_result_shape,
    run=_run,
    twin=from_homogeneous_in_torch,
)
