"""Which operand elements the live results depend on, for ops whose backward formula does not show it.

A zero slope is written as fresh zeros, `logcumsumexp` takes its cotangent's logarithm, and `matrix_exp` packs it into a
larger matrix. What such an op reads is known from its definition instead. None of them makes an element dead.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.repair.mending.selection import kind_of
from gradguard.tensors import floats_in, is_dense_float, mapped

Footprint = Callable[[Tensor], Tensor]
"""From the live elements of an op's one result to those of its operand, which has the same shape."""

_SCANS = frozenset({"Cumprod", "Logcumsumexp"})
_MATRIX_FUNCTIONS = frozenset({"LinalgMatrixExp"})
_FLAT = frozenset({"Floor", "Ceil", "Round", "Trunc", "Sign", "Normal", "Bernoulli", "Poisson"})
_MAY_BE_FLAT = _FLAT | {"Sgn", "Angle", "Div", "Pow"}  # of real numbers; with a rounding mode; to the power of 0


def footprint_of(node: Node | None) -> Footprint | None:
    """The footprint of this node's op. None if it has to be followed through its formula."""
    if node is None:
        return None
    kind = kind_of(node)
    if kind in _SCANS:
        return partial(_up_to_the_last, _torch.scanned_dimension(node))
    return _whole_matrices if kind in _MATRIX_FUNCTIONS else None


def is_flat(node: Node) -> bool:
    """Whether the gradient is zero whatever the cotangent holds, NaN included."""
    return kind_of(node) in _FLAT


def may_be_flat(node: Node | None) -> bool:
    """Whether this is an elementwise op whose formula may ignore its cotangent."""
    return node is not None and kind_of(node) in _MAY_BE_FLAT


def _up_to_the_last(dimension: int, live: Tensor) -> Tensor:
    """A scan reads each element up to its last live result."""
    return live.flip(dimension).cumsum(dimension).flip(dimension) > 0


def _whole_matrices(live: Tensor) -> Tensor:
    """A matrix function reads all of each matrix that has a live result."""
    return live.any((-2, -1), keepdim=True).expand_as(live)


class TamedFormula:
    """Runs a formula's kernels as if the saved tensors were finite outside the footprint, where nothing reads them."""

    def __init__(self, live: Tensor, cotangent: Tensor) -> None:
        self._live = live
        self._not_saved = {id(cotangent): cotangent}
        """The cotangent, and all that the formula has computed. Holding them keeps their `id`s from being reused."""
        self.tamed: Tensor | None = None
        """The elements that were replaced in the first saved tensor that had any."""

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _torch.mutated_arguments(op, args, kwargs):
            args, kwargs = mapped(self._finite_where_dead, (tuple(args), kwargs))
        returned = op(*args, **kwargs)
        self._not_saved.update((id(result), result) for result in floats_in(returned))
        return returned

    def _finite_where_dead(self, value: Any) -> Any:
        if not is_dense_float(value) or id(value) in self._not_saved:
            return value
        if (value.shape, value.device) != (self._live.shape, self._live.device) or all_finite(value):
            return value
        spoiled = ~(self._live | value.isfinite())
        if self.tamed is None and spoiled.any():
            self.tamed = spoiled
        return value.masked_fill(spoiled, 1)
