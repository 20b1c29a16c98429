"""Tell a gradient that is only the rounding of terms that cancel from one that is small."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.tensors import Noise, floats_in, is_dense_float, mapped

_ULPS = 64
_MOST_JITTER = 1 / 16
"""As a share of the operand. In bfloat16, that many roundings would be half of it."""
_MARGIN = 4


class Jitter(_torch.TorchDispatchMode):
    """Moves each kernel's operands by many times their rounding. NaN counts as zero, as it does where it is dead.

    A true result then moves by a small share of itself, and the remains of a cancellation by many times themselves.
    """

    def __init__(self, epsilon: float, seed: int) -> None:
        super().__init__()
        self._share = min(_ULPS * epsilon, _MOST_JITTER)
        self._noise = Noise(seed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        is_repeatable = "c10d" not in op.namespace and torch.Tag.nondeterministic_seeded not in op.tags
        results = floats_in(result)
        operands = floats_in((args, kwargs))
        # A comparison has no float result, and so keeps its ties.
        if not (is_repeatable and results and operands) or _torch.mutated_arguments(op, args, kwargs):
            return result
        if op.is_view or _share_memory(operands, results):
            return result
        moved_args, moved_kwargs = mapped(self._moved, (tuple(args), kwargs))
        return mapped(_without_nan, op(*moved_args, **moved_kwargs))

    def _moved(self, value: Any) -> Any:
        if not is_dense_float(value):
            return value
        return _without_nan(value) * (1 + self._share * self._noise.like(value.real, -1, 1))


def _share_memory(operands: list[Tensor], results: list[Tensor]) -> bool:
    read = {operand.untyped_storage() for operand in operands}
    return any(result.untyped_storage() in read for result in results)


def _without_nan(value: Any) -> Any:
    return torch.where(value.isnan(), 0, value) if is_dense_float(value) else value


class FiniteTerms(_torch.TorchDispatchMode):
    """Leaves out of a backward formula each term that is not finite, so that it hides no other in a sum.

    For probes only. In the real pass such a term is dead, or has a proof of its own, or stays NaN.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or _torch.mutated_arguments(op, args, kwargs):
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        if all_finite(floats_in(result)):
            return result
        if torch.Tag.pointwise in op.tags:
            return mapped(_finite, result)
        # A sum or a matrix product has mixed the bad terms with good ones, so it must run again without them.
        finite_args, finite_kwargs = mapped(_finite, (tuple(args), kwargs))
        return op(*finite_args, **finite_kwargs)


def _finite(value: Any) -> Any:
    return torch.where(value.isfinite(), value, 0) if is_dense_float(value) else value


def is_only_rounding(gradient: Tensor, *shaken: Tensor) -> bool:
    """Whether a gradient is zero, or is dwarfed by how far it moves under `Jitter`.

    Element by element too, or one element's rounding would excuse a neighbour's true gradient.
    """
    if not gradient.count_nonzero():
        return True
    sizes = gradient.abs()
    moves = torch.zeros_like(sizes)
    for other in shaken:
        moves = moves.maximum((other - gradient).abs().nan_to_num_(0, 0, 0))
    return bool(moves.max() >= _MARGIN * sizes.max() and (_MARGIN * moves >= sizes).all())
