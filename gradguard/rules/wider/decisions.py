"""Keep labels, masks, indices, rounded values and the numbers that Python reads as they are written.

A decision is any call with a result that is no float tensor, or whose float result jumps. It reads its operands as
written wherever those are finite, and runs in the code's own types, so that `0.7` is rounded as it always was.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.rules.wider.kinds import Op
from gradguard.rules.wider.twins import RAISED, Twins, rehearsed
from gradguard.rules.wider.values import WideValues, widened
from gradguard.tensors import flattened, floats_in, is_dense, is_dense_float

_ROUNDINGS = 16
"""How many of its type's roundings a value may gather on its way, and still be the same value."""


def discrete_parts(result: Any) -> list[Any]:
    """Those of a call's results that a wider type cannot make more precise, but only different."""

    def is_discrete(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.is_quantized or (is_dense(value) and not is_dense_float(value))
        return value is not None and value is not RAISED

    return [each for each in flattened(result) if is_discrete(each)]


class Decisions:
    def __init__(self, values: WideValues, twins: Twins, doubts: bool) -> None:
        """One that `doubts` reads the wide value where it is far from the written one, as a swallowed overflow is.

        If such a pass and a plain one give the same gradient, those decisions did not matter.
        """
        self._values = values
        self._twins = twins
        self._doubts = doubts

    def selects_alike(self, op: Op) -> bool:
        """Whether the wide operands give the indices that are due. `max` or `sort` can then keep its wide values."""
        width = reduce(torch.promote_types, (each.dtype.to_real() for each in op.operands))
        due = rehearsed(op, lambda each: self._reading(each).to(widened(each.dtype, width)))
        wide = rehearsed(op, lambda each: each.detach().to(widened(each.dtype, width)))
        if due is RAISED or wide is RAISED:
            return True
        pairs = zip(discrete_parts(due), discrete_parts(wide), strict=True)
        return all(a.equal(b) if isinstance(a, Tensor) else a == b for a, b in pairs)

    def make(self, op: Op) -> Any:
        """Run the call. A float target is left as it is, and its new values are returned."""
        with _torch.without_dispatch_modes():
            readings = self._readings(op)
            beyond = [_beyond(readings[id(each)], self._values.nominal(each)) for each in op.operands]
            beyond = [each for each in beyond if each.any()]

        def run_in(width: torch.dtype | None) -> Any:
            copies: list[tuple[Tensor, Tensor, int]] = []

            def stand_in(value: Any) -> Any:
                if not is_dense_float(value):
                    return value
                nominal = self._values.nominal(value)
                if width is None and value.dtype == nominal and value not in self._twins and value is not op.target:
                    return value
                copy = value.to(widened(nominal, width) if width else nominal, copy=True)
                with _torch.without_dispatch_modes():
                    copy.data.copy_(readings[id(value)])  # unseen by autograd, as rounding is
                copies.append((value, copy, _torch.version(copy)))
                return copy

            result = op.with_operands(stand_in).run()
            for original, copy, version in copies if op.target is None else ():
                if _torch.version(copy) != version:  # a script may edit any operand
                    self._twins.forget([original.copy_(copy)])
            return result

        if not beyond or op.needs_its_own_type:
            return run_in(None)
        wide = run_in(reduce(torch.promote_types, (each.dtype.to_real() for each in op.operands)))
        if not (op.is_pointwise and is_dense(wide)) or (op.target is not None and not is_dense_float(op.target)):
            return wide
        is_beyond = reduce(torch.logical_or, (each.to(wide.device) for each in beyond))
        return torch.where(is_beyond, wide, run_in(None))

    def _readings(self, op: Op) -> dict[int, Tensor]:
        """By `id`. Where one operand must be read wide, so must the others: a wide median equals no written value."""
        readings = {id(each): self._reading(each) for each in op.operands}
        twinned = [each for each in op.operands if each in self._twins and not self._twins.is_data(each)]
        failed = [each for each in twinned if not all_finite(self._twins.value(each))]
        for tensor in twinned:
            for other in (each for each in failed if each is not tensor):
                is_aligned = op.is_pointwise and other.shape == tensor.shape and not self._doubts
                stays = self._twins.value(other).isfinite() if is_aligned else tensor.new_zeros((), dtype=torch.bool)
                readings[id(tensor)] = readings[id(tensor)].where(stays, tensor.detach())
        return readings

    def _reading(self, tensor: Tensor) -> Tensor:
        """The values to decide by, in the tensor's real type."""
        wide = tensor.detach()
        if tensor not in self._twins:
            return wide
        written = self._twins.value(tensor)
        if self._doubts and wide.numel():
            sizes = wide.abs().nan_to_num(0, 0, 0)
            if not self._twins.lineage([tensor]).has_false_zeros:  # or even the smallest value counts
                sizes += sizes.median()
            epsilon = torch.finfo(written.dtype).eps
            share = max(_ROUNDINGS * epsilon, epsilon**0.5)
            return written.to(wide.dtype).where((written - wide).abs() <= share * sizes, wide)
        return written.to(wide.dtype) if all_finite(written) else written.to(wide.dtype).where(written.isfinite(), wide)


def round_like_a_cast(result: Tensor, nominal: torch.dtype, written: Any) -> None:
    """Round a narrowing cast's result in place, wherever that leaves it finite.

    `written` is the cast's result as written. It says which way a value between two neighbours goes.
    """
    wide = result.data
    rounded = wide.to(nominal).to(wide.dtype)
    for each in floats_in(written):
        is_a_neighbour = (each - wide).abs() <= torch.finfo(nominal).eps * wide.abs()
        rounded = each.to(wide.dtype).where(is_a_neighbour, rounded)
    wide.copy_(rounded if all_finite(rounded) else rounded.where(rounded.isfinite(), wide))


def _beyond(values: Tensor, nominal: torch.dtype) -> Tensor:
    """The mask of those that overflow or vanish in this type."""
    if values.dtype == nominal:
        return values.new_zeros((), dtype=torch.bool)
    narrow = values.to(nominal)
    return (narrow.isinf() & values.isfinite()) | ((narrow == 0) & (values != 0))
