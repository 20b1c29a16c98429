"""The ends of a type's range belong to the type and not to the model, so they widen too.

Code names them in `x.clamp(max=finfo(x.dtype).max)`, as T5 does, and in an attention mask of `finfo(x.dtype).min`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gradguard.tensors import all_set, floats_in, is_dense_float, mapped

CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max", "clamp_", "clip_", "clamp_min_", "clamp_max_"})
BOUNDED = CLAMPS | {"hardtanh", "hardtanh_"}
_ADDS_A_MASK = frozenset(
    {"add", "radd", "sub", "baddbmm", "scaled_dot_product_attention", "multi_head_attention_forward"}
)
_FILLS = frozenset({"masked_fill", "where", "setitem", "index_fill", "max", "maximum", "min", "minimum"})
_NEAR = 0.98  # of a type's end, from where a bound is taken to mean the end
_LIFTED = 2.0**-16  # of the wide type's end, which leaves room for a mask to be scaled
_END = torch.finfo(torch.float16).max  # no score comes near the end of another type


def lifted(bounds: Any, nominal: torch.dtype, wide: torch.dtype) -> Any:
    """A clamp's bounds, with those at the end of the nominal type's range moved far out."""
    end = _NEAR * torch.finfo(nominal).max
    far = torch.finfo(wide).max / 2

    def moved(bound: Any) -> Any:
        if is_dense_float(bound) and not bound.requires_grad:
            values: Tensor = bound.to(wide)
            return values.where((values.abs() < end) | values.isinf(), values.sign() * far)
        is_at_the_end = type(bound) in (int, float) and end <= abs(bound) < far
        if not is_at_the_end:
            return bound
        return far if bound > 0 else -far

    return mapped(moved, bounds)


def rounded_bounds(bounds: Any, nominal: torch.dtype) -> Any:
    """A clamp's numbers as its own type rounds them, so that a value which sits on a bound still does.

    One that rounds to a whole number, as `1e-12` and `1 - 1e-7` do in float16, is a margin that the type has lost.
    """

    def rounded(bound: Any) -> Any:
        if type(bound) is not float:
            return bound
        value = torch.tensor(bound, dtype=torch.float64, device="cpu").to(nominal).item()
        return value if math.isfinite(value) and value % 1 else bound

    return mapped(rounded, bounds)


def overflows(tensor: Tensor, nominal: torch.dtype) -> bool:
    """Whether a wide value is too large for its nominal type. An end that was lifted is not."""
    if not tensor.numel() or tensor.is_complex() or tensor.dtype == nominal:
        return False
    end = torch.finfo(nominal).max
    least, most = tensor.detach().aminmax()
    if -end <= least and most <= end:
        return False
    sizes = tensor.detach().abs()
    is_too_large = sizes.to(nominal).isinf()
    is_not_lifted = sizes < torch.finfo(tensor.dtype).max * _LIFTED
    return bool((is_too_large & is_not_lifted).any())


def takes_a_mask(op: str) -> bool:
    """Whether the op can put a mask's huge values into scores, by adding or by filling."""
    return op.rstrip("_") in _ADDS_A_MASK or op.rstrip("_") in _FILLS


def with_masks_lifted(op: str, operands: Any, target: Any, wide: torch.dtype) -> Any:
    """The widened operands of an op in float16, with each mask moved to the wide type's end.

    Left at -65504, a mask would no longer outweigh the scores.
    """
    others = [tensor for tensor in floats_in(operands) if not _is_a_mask(tensor)]
    if not others:  # a mask is being built, and code may yet compare it with the type's end
        return operands
    far = torch.finfo(wide).max / 2

    def moved(value: Any) -> Any:
        if type(value) in (int, float):
            fills_with_the_end = abs(value) == _END and op.rstrip("_") in _FILLS
            return far * (value / _END) if fills_with_the_end else value
        if not is_dense_float(value) or value is target or any(value is other for other in others):
            return value
        return value.where(value.abs() != _END, value.sign() * far)

    return mapped(moved, operands)


def _is_a_mask(tensor: Tensor) -> bool:
    """Whether it is a constant of nothing but zeros, ones, infinities and the ends of float16."""
    if tensor.requires_grad or tensor.is_complex():
        return False
    first = tensor[(slice(1),) * tensor.dim()]  # enough to tell most activations, at little cost
    return all(all_set((part == 0) | (part == 1) | (part.abs() == _END) | part.isinf()) for part in (first, tensor))
