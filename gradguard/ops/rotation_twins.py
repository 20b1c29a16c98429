"""The rotation conversions in pure torch, with right derivatives of the second order too."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Series in a square s, long enough for double precision below each limit.
_SMALL_ANGLE_SQUARED = 0.25
_HALF_COSINE = [(-0.25) ** n / math.factorial(2 * n) for n in range(8)]  # cos(sqrt(s) / 2)
_HALF_SINE_RATIO = [(-0.25) ** n / math.factorial(2 * n + 1) / 2 for n in range(8)]  # sin(sqrt(s) / 2) / sqrt(s)
_SMALL_SINE_SQUARED = 0.01
_ARCTANGENT_RATIO = [(-1) ** n / (2 * n + 1) for n in range(10)]  # atan(sqrt(s)) / sqrt(s)


def axis_angle_to_quaternion(vector: Tensor) -> Tensor:
    square = (vector * vector).sum(-1, keepdim=True)
    small = square < _SMALL_ANGLE_SQUARED
    # Each formula gets a harmless operand where the other is taken, so that it adds no NaN to the gradient.
    near = torch.where(small, square, 0)
    angle = torch.where(small, 1, square).sqrt()
    cosine = torch.where(small, _polynomial(near, _HALF_COSINE), (angle / 2).cos())
    ratio = torch.where(small, _polynomial(near, _HALF_SINE_RATIO), (angle / 2).sin() / angle)
    return torch.cat([cosine, ratio * vector], -1)


def axis_angle_to_matrix(vector: Tensor) -> Tensor:
    return _matrix_of_unit(axis_angle_to_quaternion(vector))


def quaternion_to_axis_angle(quaternion: Tensor) -> Tensor:
    unit = _normalised(quaternion)
    w, vector = torch.where(quaternion[..., :1] < 0, -unit, unit).split([1, 3], -1)
    square = (vector * vector).sum(-1, keepdim=True)
    small = square < _SMALL_SINE_SQUARED
    near_w = torch.where(small, w, 1)
    sine = torch.where(small, 1, square).sqrt()
    series = _polynomial(square / (near_w * near_w), _ARCTANGENT_RATIO) / near_w
    return 2 * torch.where(small, series, torch.atan2(sine, w) / sine) * vector


def quaternion_to_matrix(quaternion: Tensor) -> Tensor:
    return _matrix_of_unit(_normalised(quaternion))


def matrix_to_axis_angle(matrix: Tensor) -> Tensor:
    return quaternion_to_axis_angle(matrix_to_quaternion(matrix))


def matrix_to_quaternion(matrix: Tensor) -> Tensor:
    """Chooses a row of the symmetric matrix 4 q q' before taking any root."""
    m00, m01, m02, m10, m11, m12, m20, m21, m22 = matrix.flatten(-2).split(1, -1)
    trace = m00 + m11 + m22
    is_w = trace > 0
    is_x = (m00 > m11) & (m00 > m22)
    is_y = m11 > m22

    def pick(w: Tensor, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return torch.where(is_w, w, torch.where(is_x, x, torch.where(is_y, y, z)))

    wx = m21 - m12
    wy = m02 - m20
    wz = m10 - m01
    xy = m01 + m10
    xz = m02 + m20
    yz = m12 + m21
    diagonal = 1 + pick(trace, m00 - m11 - m22, m11 - m00 - m22, m22 - m00 - m11)
    rows = (
        (diagonal, wx, wy, wz),
        (wx, diagonal, xy, xz),
        (wy, xy, diagonal, yz),
        (wz, xz, yz, diagonal),
    )
    return torch.cat([pick(*row) for row in rows], -1) / (2 * diagonal.sqrt())


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _normalised(quaternion: Tensor) -> Tensor:
    """The unit quaternion; the identity for zero. It scales first, so that no square overflows or underflows."""
    size = quaternion.detach().abs().sum(-1, keepdim=True)
    vanishes = size < torch.finfo(quaternion.dtype).tiny
    identity = torch.eye(1, 4, dtype=quaternion.dtype, device=quaternion.device)[0]
    scaled = torch.where(vanishes, identity, quaternion / torch.where(vanishes, 1, size))
    return scaled / (scaled * scaled).sum(-1, keepdim=True).sqrt()


def _matrix_of_unit(unit: Tensor) -> Tensor:
    w, x, y, z = unit.unbind(-1)
    rows = (
        (1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)),
        (2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)),
        (2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)),
    )
    return torch.stack([torch.stack(row, -1) for row in rows], -2)
