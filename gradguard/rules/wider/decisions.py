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
from gradguard.rules.wider.op_call import OpCall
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

    return [part for part in flattened(result) if is_discrete(part)]


class Decisions:
    """Makes the decisions of one wide pass."""

    def __init__(self, values: WideValues, twins: Twins, doubts: bool) -> None:
        """With `doubts`, read the wide value where it is far from the written one, as a swallowed overflow is.

        If such a pass and a plain one give the same gradient, those decisions did not matter.
        """
        self._values = values
        self._twins = twins
        self._doubts = doubts

    def selects_alike(self, op: OpCall) -> bool:
        """Whether the wide operands give the indices that are due. `max` or `sort` can then keep its wide values."""
        width = _widest_type_in(op)
        due = rehearsed(op, lambda operand: self._reading(operand).to(widened(operand.dtype, width)))
        wide = rehearsed(op, lambda operand: operand.detach().to(widened(operand.dtype, width)))
        if due is RAISED or wide is RAISED:
            return True
        pairs = zip(discrete_parts(due), discrete_parts(wide), strict=True)
        return all(_are_equal(due_part, wide_part) for due_part, wide_part in pairs)

    def make(self, op: OpCall) -> Any:
        """Run the call as a decision. A float target is left as it is, and its new values are returned.

        It runs in the nominal types, but for values that those cannot hold.
        """
        with _torch.without_dispatch_modes():
            readings = self._readings(op)
            beyond = [_beyond(readings[id(operand)], self._values.nominal(operand)) for operand in op.operands]
            beyond = [mask for mask in beyond if mask.any()]
        if not beyond or op.needs_its_own_type:
            return self._run_on(readings, op, None)

        wide = self._run_on(readings, op, _widest_type_in(op))
        if not (op.is_pointwise and is_dense(wide)):
            return wide
        if op.target is not None and not is_dense_float(op.target):
            return wide
        # A pointwise call needs the wide result only for the elements that are out of range.
        is_beyond = reduce(torch.logical_or, (mask.to(wide.device) for mask in beyond))
        return torch.where(is_beyond, wide, self._run_on(readings, op, None))

    def _run_on(self, readings: dict[int, Tensor], op: OpCall, width: torch.dtype | None) -> Any:
        """Run the call on copies that hold the readings: in this width, or with None in the nominal types."""
        copies: list[tuple[Tensor, Tensor, int]] = []

        def stand_in(value: Any) -> Any:
            if not is_dense_float(value):
                return value
            nominal = self._values.nominal(value)
            is_as_written = width is None and value.dtype == nominal and value not in self._twins
            if is_as_written and value is not op.target:
                return value
            copy = value.to(widened(nominal, width) if width else nominal, copy=True)
            with _torch.without_dispatch_modes():
                copy.data.copy_(readings[id(value)])  # unseen by autograd, as rounding is
            copies.append((value, copy, _torch.version(copy)))
            return copy

        result = op.with_operands(stand_in).run()
        if op.target is None:
            for original, copy, version in copies:
                if _torch.version(copy) != version:  # a script may edit any operand
                    original.copy_(copy)
                    self._twins.forget([original])
        return result

    def _readings(self, op: OpCall) -> dict[int, Tensor]:
        """The values to decide by, under each operand's `id`.

        Where one operand must be read wide, so must the others: a wide median equals no written value.
        """
        twins = self._twins
        readings = {id(operand): self._reading(operand) for operand in op.operands}
        twinned = [operand for operand in op.operands if operand in twins and not twins.is_data(operand)]
        failed = [operand for operand in twinned if not all_finite(twins.value(operand))]
        for tensor in twinned:
            for other in failed:
                if other is tensor:
                    continue
                is_aligned = op.is_pointwise and other.shape == tensor.shape and not self._doubts
                stays = twins.value(other).isfinite() if is_aligned else tensor.new_zeros((), dtype=torch.bool)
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
        if all_finite(written):
            return written.to(wide.dtype)
        return written.to(wide.dtype).where(written.isfinite(), wide)


def round_like_a_cast(result: Tensor, nominal: torch.dtype, written: Any) -> None:
    """Round a narrowing cast's result in place, wherever that leaves it finite.

    `written` is the cast's result as written. It says which way a value between two neighbours goes.
    """
    wide = result.data
    rounded = wide.to(nominal).to(wide.dtype)
    for twin in floats_in(written):
        is_a_neighbour = (twin - wide).abs() <= torch.finfo(nominal).eps * wide.abs()
        rounded = twin.to(wide.dtype).where(is_a_neighbour, rounded)
    wide.copy_(rounded if all_finite(rounded) else rounded.where(rounded.isfinite(), wide))


def _widest_type_in(op: OpCall) -> torch.dtype:
    return reduce(torch.promote_types, (operand.dtype.to_real() for operand in op.operands))


def _are_equal(first: Any, second: Any) -> Any:
    return first.equal(second) if isinstance(first, Tensor) else first == second


def _beyond(values: Tensor, nominal: torch.dtype) -> Tensor:
    """The mask of the values that overflow or vanish in this type."""
    if values.dtype == nominal:
        return values.new_zeros((), dtype=torch.bool)
    narrow = values.to(nominal)
    return (narrow.isinf() & values.isfinite()) | ((narrow == 0) & (values != 0))
