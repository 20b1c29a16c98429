"""Shake what backward loses to the wide type's own underflow. A gradient that depends on it then moves.

A slope squares its operand: that of `1 / x` is `-1 / x**2`. So it can vanish, and leave a finite and wrong gradient,
while each value of the forward pass is far inside the range. Each further derivative narrows that range again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.tensors import is_dense_float

_ULPS = 8
_PRODUCTS = frozenset(getattr(torch.ops.aten, name) for name in ("mul", "div", "reciprocal", "pow", "rsqrt"))


class UnderflowShaker(_torch.TorchDispatchMode):
    """Shakes each product, quotient and power of the reference's backward pass."""

    supports_higher_order_operators = True

    def __init__(self, width: torch.dtype) -> None:
        super().__init__()
        self._width = width

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_a_slope = getattr(function, "overloadpacket", None) in _PRODUCTS and _torch.inside_backward()
        if is_a_slope and is_dense_float(result) and result.dtype.to_real() == self._width:
            with _torch.without_dispatch_modes():
                return _shaken(result, args)
        return result


def _shaken(result: Tensor, operands: tuple[Any, ...]) -> Tensor:
    """The result, moved by a few times its rounding where it has underflowed. A product with zero is exact."""
    limits = torch.finfo(result.dtype)
    is_lost = result.abs() < limits.tiny
    if not is_lost.any():
        return result
    for operand in operands:
        is_lost &= operand != 0
    step = result.new_full((), limits.tiny) * (_ULPS * limits.eps)
    step = step.where(step != 0, limits.tiny)  # for a device that flushes subnormal numbers
    return result.where(~is_lost, result + step)
