"""Run one call in a wider type, or in its nominal types on operands that are wide."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.rules.wider.as_written import (
    swallowed_by_a_mask,
    with_hidden_rows_lowered,
    with_own_epsilon,
    with_signs_as_written,
)
from gradguard.rules.wider.decisions import round_like_a_cast
from gradguard.rules.wider.kinds import Kind
from gradguard.rules.wider.limits import BOUNDED, CLAMPS, lifted, rounded_bounds, takes_a_mask, with_masks_lifted
from gradguard.rules.wider.op_call import OpCall
from gradguard.rules.wider.shaking import Shaker
from gradguard.rules.wider.twins import Twins
from gradguard.rules.wider.values import WideValues, widened
from gradguard.tensors import floats_in, is_dense, is_dense_float

_PASSED_TO_A_CAST = ("memory_format", "non_blocking")
_ASSIGNMENTS = frozenset({"copy_", "setitem", "fill_"})


class _Refused(Exception):
    """An op raised on wide operands."""


class Arithmetic:
    """Runs the calls of one pass that are no decisions.

    A width of None stands for the nominal types, and `written` is the call's result as written.
    """

    def __init__(self, values: WideValues, twins: Twins, shaker: Shaker | None) -> None:
        self._values = values
        self._twins = twins
        self._shaker = shaker
        self.count = 0
        """How many calls have been shaken so far, which decides the next one's noise."""

    def run(self, op: OpCall, width: torch.dtype | None, written: Any = None) -> Any:
        """Run the call in this width. One that cannot be runs in its nominal types, and its results are widened."""
        values = self._values
        first: Any = op.args[0] if op.args else None
        if op.kind is Kind.CAST and is_dense(first) and (width or first in self._twins):
            return self._cast(op, width, written)
        if width is None:
            return self._in_type(op, None, written)

        if op.name in CLAMPS and values.was_asked(first):
            bounds, kwargs = lifted((op.args[1:], op.kwargs), values.nominal(first), first.dtype)
            op = op.with_arguments((first, *bounds), kwargs)
        if op.name in BOUNDED and is_dense_float(first):
            op = op.with_arguments(*rounded_bounds((op.args, op.kwargs), values.nominal(first)))

        if op.kind in (Kind.ARITHMETIC, Kind.FUNCTION) and op.operands:
            with suppress(_Refused):  # it may have no kernel for the type; if the fault is another, it recurs below
                return self._in_type(self._with_casts_made(op, width), width, written)
        return self.widened_results(self._in_type(op, None, written), width)

    def widened_results(self, result: Any, width: torch.dtype) -> Any:
        """The float results of a narrow call in this width, so that a later edit in place has room."""
        if isinstance(result, list | tuple):
            parts = [*map(partial(self.widened_results, width=width), result)]
            return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)
        if not is_dense_float(result) or _is_a_weight(result):
            return result
        return self._values.mark(result.to(widened(result.dtype, width)), self._values.nominal(result))

    def _cast(self, op: OpCall, width: torch.dtype | None, written: Any) -> Any:
        """Run a cast: it changes the nominal type and rounds as it would have, but its result stays wide."""
        values = self._values
        tensor = op.args[0]
        nominal = values.nominal(tensor)

        def emptied(value: Any) -> Any:
            return value.new_empty((0,) * value.dim(), dtype=values.nominal(value)) if is_dense(value) else value

        # Casts have many signatures. On empty tensors, the call itself tells which type and device it asks for.
        wanted = op.with_operands(emptied).run()
        if not isinstance(wanted, Tensor):
            return wanted
        options = {name: op.kwargs[name] for name in _PASSED_TO_A_CAST if name in op.kwargs}
        if wanted.dtype == nominal:
            result = tensor.to(wanted.device, copy=op.kwargs.get("copy", False), **options)
            return values.mark(result, nominal) if is_dense_float(result) else result
        dtype = widened(wanted.dtype, width) if width else wanted.dtype
        if not is_dense_float(wanted):
            return tensor.to(wanted.device, dtype, copy=True, **options)
        if _narrows(nominal, wanted.dtype):
            return self._rounded(tensor.to(wanted.device, **options), wanted.dtype, dtype, written)
        source = tensor if width else values.cast(tensor, nominal)
        return values.mark(source.to(wanted.device, dtype, copy=True, **options), wanted.dtype)

    def _rounded(self, tensor: Tensor, nominal: torch.dtype, dtype: torch.dtype, written: Any) -> Tensor:
        """A cast to `nominal`, held in `dtype`."""
        result = tensor.to(torch.promote_types(tensor.dtype, dtype), copy=True)
        with _torch.without_dispatch_modes():
            round_like_a_cast(result, nominal, written)
        return self._values.mark(result.to(dtype), nominal)

    def _with_casts_made(self, op: OpCall, width: torch.dtype) -> OpCall:
        """The call with its operands rounded, where an argument `dtype` or an assignment would narrow them."""
        wanted = next((leaf for leaf in op.leaves if isinstance(leaf, torch.dtype)), None)
        if op.name in _ASSIGNMENTS and is_dense_float(op.target):
            wanted = self._values.nominal(op.target)
        if wanted is None or not wanted.is_floating_point:
            return op

        def cast(value: Any) -> Any:
            if not is_dense_float(value) or value.is_complex() or not _narrows(self._values.nominal(value), wanted):
                return value
            return self._rounded(value, wanted, widened(wanted, width), self._twins.value(value).to(wanted))

        return op.with_operands(cast)

    def _in_type(self, op: OpCall, width: torch.dtype | None, written: Any) -> Any:
        """Run the call on copies of its operands in this width."""
        values = self._values
        copies: dict[int, tuple[Tensor, Tensor, int]] = {}  # by `id`: the operand, its copy and the copy's version

        def converted(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return widened(value, width) if width else value
            if not is_dense_float(value):
                return value
            dtype = widened(values.nominal(value), width) if width else values.nominal(value)
            if dtype != value.dtype and id(value) not in copies:
                copy = values.cast(value, dtype)
                copies[id(value)] = value, copy, _torch.version(copy)
                if op.kind is Kind.FUNCTION and value in self._twins:  # its own calls will ask for them
                    self._twins.keep(copy, self._twins.value(value), self._twins.lineage([value]))
            return copies[id(value)][1] if id(value) in copies else value

        call = op.with_operands(converted)
        result = self._run_wide(call, width, written) if width else call.run()
        for original, copy, version in copies.values():
            if _was_edited(op, original, copy, version):
                self._write_back(op, original, copy)
                if result is copy:
                    result = original
        return result

    def _write_back(self, op: OpCall, original: Tensor, copy: Tensor) -> None:
        """Give an operand the edit that the call has made to its copy."""
        bypasses_autograd = _is_a_weight(original) or not copy.grad_fn
        destination = original.data if bypasses_autograd else original
        destination.copy_(copy)
        if op.target is None:  # only a target's twin gets the same edit
            self._twins.forget([original])

    def _run_wide(self, op: OpCall, width: torch.dtype, written: Any) -> Any:
        """Run a call whose operands are wide already. Raises `_Refused` if it does not take them."""
        operands = op.operands
        op = self._with_arguments_adjusted(op, width)
        with _torch.without_dispatch_modes():
            swallowed = swallowed_by_a_mask(op)
        try:
            with nullcontext() if op.kind is Kind.FUNCTION else _torch.without_autocast():
                result = op.run()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            raise _Refused from error

        result = with_signs_as_written(op, result, written)
        self._adopt(op, operands, floats_in(result), written)
        if swallowed is not None:
            with _torch.without_dispatch_modes():
                rounded = result.detach().clone()
                round_like_a_cast(rounded, self._values.nominal(result), None)
                result.data.copy_(rounded.where(swallowed, result.data))
        return result

    def _with_arguments_adjusted(self, op: OpCall, width: torch.dtype) -> OpCall:
        """The call with epsilons and masks that act as they do as written, and in the reference a shaken matrix."""
        nominal = self._values.nominal
        operands = op.operands  # the copies that are made below have no nominal type
        op = with_own_epsilon(op, nominal)
        op = with_hidden_rows_lowered(op, nominal)
        if self._shaker and op.args and is_dense_float(op.args[0]):
            first = self._shaker.shaken_operand(op.name, op.args[0], self.count)
            if first is not op.args[0]:
                op = op.with_arguments((first, *op.args[1:]), op.kwargs)
        if takes_a_mask(op.name) and torch.float16 in map(nominal, operands):
            op = op.with_arguments(*with_masks_lifted(op.name, (op.args, op.kwargs), op.target, width))
        return op

    def _adopt(self, op: OpCall, operands: list[Tensor], results: list[Tensor], written: Any) -> None:
        """Give new results their nominal types, and in the reference their noise.

        Under autocast, only the call as written knows those types.
        """
        values = self._values
        read = {operand.untyped_storage() for operand in operands}
        types = [twin.dtype for twin in floats_in(written)]
        if len(types) != len(results):
            types = [reduce(torch.promote_types, map(values.nominal, operands))] * len(results)
        for result, nominal in zip(results, types, strict=True):
            if values.is_wide(result) or result.untyped_storage() not in read:
                values.mark(result, nominal)
        if self._shaker and op.kind is not Kind.FUNCTION:
            made = [result for result in results if op.target is not None or result.untyped_storage() not in read]
            self.count += 1
            with _torch.without_dispatch_modes():
                self._shaker.shake(op.name, operands, made, self.count)


def _was_edited(op: OpCall, original: Tensor, copy: Tensor, version: int) -> bool:
    """Whether the call has written to an operand's copy, which had this version before."""
    if _torch.version(copy) != version:
        return True
    return op.may_have_written(original, copy) and not copy.equal(original.to(copy.dtype))


def _narrows(source: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether a cast between these types can lose range or precision."""
    is_float = source.is_floating_point or source.is_complex
    return is_float and source.itemsize > 1 and torch.promote_types(source, wanted) != wanted


def _is_a_weight(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad
