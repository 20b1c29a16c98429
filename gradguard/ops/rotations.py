"""Conversions among rotation vectors, (w, x, y, z) quaternions and matrices, with kornia's names and conventions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradguard.ops import backends, checks
from gradguard.ops import rotation_twins as twins
from gradguard.ops.fused import FusedOp


def axis_angle_to_quaternion(axis_angle: Tensor) -> Tensor:
    """(*, 3) to (*, 4). The naive `v * sin(|v| / 2) / |v|` has a NaN gradient at zero rotation."""
    return _convert(axis_angle, "axis_angle_to_quaternion")


def axis_angle_to_rotation_matrix(axis_angle: Tensor) -> Tensor:
    """(*, 3) to (*, 3, 3). Rodrigues' formula needs the axis `v / |v|`, whose gradient is NaN at zero rotation."""
    return _convert(axis_angle, "axis_angle_to_rotation_matrix")


def quaternion_to_axis_angle(quaternion: Tensor) -> Tensor:
    """(*, 4), of any length, to (*, 3), with an angle of at most pi.

    The naive `2 * atan2(|u|, w) * u / |u|` has a NaN gradient at zero rotation. The zero quaternion gives zero.
    """
    return _convert(quaternion, "quaternion_to_axis_angle")


def quaternion_to_rotation_matrix(quaternion: Tensor) -> Tensor:
    """(*, 4), of any length, to (*, 3, 3).

    The naive `q / |q|` fails at zero, and wherever the squares underflow or overflow. The zero quaternion gives the
    identity, with zero gradient.
    """
    return _convert(quaternion, "quaternion_to_rotation_matrix")


def rotation_matrix_to_axis_angle(rotation_matrix: Tensor, check_rotation: bool = False) -> Tensor:
    """(*, 3, 3) to (*, 3). The naive `acos((trace - 1) / 2)` has an infinite slope at zero rotation and the half turn.

    `check_rotation` raises ValueError for a matrix that is not a rotation, at the cost of a host sync.
    """
    return _convert(rotation_matrix, "rotation_matrix_to_axis_angle", check_rotation)


def rotation_matrix_to_quaternion(rotation_matrix: Tensor, eps: float = 1e-8, check_rotation: bool = False) -> Tensor:
    """(*, 3, 3) to (*, 4). A `where` over four formulas like `sqrt(1 + trace)` gets NaN gradients from those not taken.

    `eps` is kornia's floor under the square root. It has no effect, since the root taken is of at least 1.
    `check_rotation` raises ValueError for a matrix that is not a rotation, at the cost of a host sync.
    """
    return _convert(rotation_matrix, "rotation_matrix_to_quaternion", check_rotation)


class _Conversion(NamedTuple):
    """One conversion: its kernel, the shape of a single rotation before and after it, and its twin."""

    kernel: int
    """Its place in `Conversion`, in csrc/kernels.h."""
    source: tuple[int, ...]
    result: tuple[int, ...]
    twin: Callable[[Tensor], Tensor]


_CONVERSIONS = {
    "axis_angle_to_quaternion": _Conversion(0, (3,), (4,), twins.axis_angle_to_quaternion),
    "axis_angle_to_rotation_matrix": _Conversion(1, (3,), (3, 3), twins.axis_angle_to_matrix),
    "quaternion_to_axis_angle": _Conversion(2, (4,), (3,), twins.quaternion_to_axis_angle),
    "quaternion_to_rotation_matrix": _Conversion(3, (4,), (3, 3), twins.quaternion_to_matrix),
    "rotation_matrix_to_axis_angle": _Conversion(4, (3, 3), (3,), twins.matrix_to_axis_angle),
    "rotation_matrix_to_quaternion": _Conversion(5, (3, 3), (4,), twins.matrix_to_quaternion),
}


def _convert(rotations: Tensor, name: str, check_rotation: bool = False) -> Tensor:
    checks.require_floats(name, "its input", rotations)
    _result_shape(rotations, name)  # for its checks, which the twins do not make
    if check_rotation:
        _require_rotations(rotations.detach(), name)
    return checks.cast(ROTATE(checks.widened(rotations, rotations.dtype), name), rotations.dtype)


def _require_rotations(matrices: Tensor, name: str) -> None:
    tolerance = torch.finfo(matrices.dtype).eps * (16 if matrices.itemsize == 2 else 100)  # kornia's
    matrices = checks.widened(matrices, matrices.dtype)
    products = (matrices.unsqueeze(-2) * matrices.unsqueeze(-3)).sum(-1)  # autocast would round a matmul
    errors = (products - torch.eye(3, device=matrices.device)).abs()
    if not (errors <= tolerance).all():
        raise ValueError(f"{name} expects a rotation, but R @ R.T is {float(errors.max()):.3g} from the identity")
    if (torch.linalg.det(matrices) < 0).any():
        raise ValueError(f"{name} expects a rotation, but got a reflection")


def _result_shape(rotations: Tensor, name: str) -> tuple[int, ...]:
    conversion = _CONVERSIONS[name]
    shape = tuple(rotations.shape)
    dims = len(conversion.source)
    if shape[-dims:] != conversion.source:
        raise checks.wrong_shape(name, "input", f"(*, {', '.join(map(str, conversion.source))})", rotations)
    return shape[:-dims] + conversion.result


def _run(cotangent: Tensor | None, outputs: list[Tensor | None], rotations: Tensor, name: str) -> None:
    conversion = _CONVERSIONS[name]
    width = math.prod(conversion.source)
    arrays = backends.addresses(rotations, cotangent, *outputs)
    rows = rotations.numel() // width
    backends.launch("convert", rotations.device, rotations.itemsize, conversion.kernel, rows, width, 0.0, arrays)


def _in_torch(rotations: Tensor, name: str) -> Tensor:
    return _CONVERSIONS[name].twin(rotations)


ROTATE = FusedOp(
    "convert_rotation", floats=["rotations"], options="str conversion", shape=_result_shape, run=_run, twin=_in_torch
)
