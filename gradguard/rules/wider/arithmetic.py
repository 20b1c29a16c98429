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
from gradguard.rules.wider.kinds import Kind, Op
from gradguard.rules.wider.limits import BOUNDED, CLAMPS, lifted, rounded_bounds, takes_a_mask, with_masks_lifted
from gradguard.rules.wider.shaking import Shaker
from gradguard.rules.wider.twins import Twins
from gradguard.rules.wider.values import WideValues, widened
from gradguard.tensors import floats_in, is_dense, is_dense_float

_PASSED_TO_A_CAST = ("memory_format", "non_blocking")
_ASSIGNMENTS = frozenset({"copy_", "setitem", "fill_"})


class _Refused(Exception):
    """An op raised on wide operands."""


class Arithmetic:
    """Of one pass. A width of None stands for the nominal types, and `written` is the call's result as written."""

    def __init__(self, values: WideValues, twins: Twins, shaker: Shaker | None) -> None:
        self._values = values
        self._twins = twins
        self._shaker = shaker
        self.count = 0
        """Of the results so far, which decides the next one's noise."""

    def run(self, op: Op, width: torch.dtype | None, written: Any = None) -> Any:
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
        """So that a later edit in place has room."""
        if isinstance(result, list | tuple):
            parts = [*map(partial(self.widened_results, width=width), result)]
            return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)
        if not is_dense_float(result) or (result.requires_grad and result.is_leaf):
            return result
        return self._values.mark(result.to(widened(result.dtype, width)), self._values.nominal(result))

    def _cast(self, op: Op, width: torch.dtype | None, written: Any) -> Any:
        values = self._values
        tensor = op.args[0]
        nominal = values.nominal(tensor)

        def emptied(value: Any) -> Any:
            return value.new_empty((0,) * value.dim(), dtype=values.nominal(value)) if is_dense(value) else value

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

    def _with_casts_made(self, op: Op, width: torch.dtype) -> Op:
        """An argument `dtype` casts the operands, and so does an assignment to a narrower tensor."""
        wanted = next((each for each in op.leaves if isinstance(each, torch.dtype)), None)
        if op.name in _ASSIGNMENTS and is_dense_float(op.target):
            wanted = self._values.nominal(op.target)
        if wanted is None or not wanted.is_floating_point:
            return op

        def cast(value: Any) -> Any:
            if not is_dense_float(value) or value.is_complex() or not _narrows(self._values.nominal(value), wanted):
                return value
            return self._rounded(value, wanted, widened(wanted, width), self._twins.value(value).to(wanted))

        return op.with_operands(cast)

    def _in_type(self, op: Op, width: torch.dtype | None, written: Any) -> Any:
        values = self._values
        copies: dict[int, tuple[Tensor, Tensor, int]] = {}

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
            is_edited = _torch.version(copy) != version
            if is_edited or (op.may_have_written(original, copy) and not copy.equal(original.to(copy.dtype))):
                (original.data if _is_a_weight(original) or not copy.grad_fn else original).copy_(copy)
                result = original if result is copy else result
                if op.target is None:
                    self._twins.forget([original])
        return result

    def _run_wide(self, op: Op, width: torch.dtype, written: Any) -> Any:
        operands = op.operands
        op = with_hidden_rows_lowered(with_own_epsilon(op, self._values.nominal), self._values.nominal)
        if self._shaker and op.args and is_dense_float(op.args[0]):
            first = self._shaker.shaken_operand(op.name, op.args[0], self.count)
            op = op if first is op.args[0] else op.with_arguments((first, *op.args[1:]), op.kwargs)
        if takes_a_mask(op.name) and torch.float16 in map(self._values.nominal, operands):
            op = op.with_arguments(*with_masks_lifted(op.name, (op.args, op.kwargs), op.target, width))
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

    def _adopt(self, op: Op, operands: list[Tensor], results: list[Tensor], written: Any) -> None:
        """Give new results their nominal types. Under autocast, only the call as written knows those."""
        values = self._values
        read = {each.untyped_storage() for each in operands}
        types = [each.dtype for each in floats_in(written)]
        if len(types) != len(results):
            types = [reduce(torch.promote_types, map(values.nominal, operands))] * len(results)
        for each, nominal in zip(results, types, strict=True):
            if values.is_wide(each) or each.untyped_storage() not in read:
                values.mark(each, nominal)
        if self._shaker and op.kind is not Kind.FUNCTION:
            made = [each for each in results if op.target is not None or each.untyped_storage() not in read]
            self.count += 1
            with _torch.without_dispatch_modes():
                self._shaker.shake(op.name, operands, made, self.count)


def _narrows(source: torch.dtype, wanted: torch.dtype) -> bool:
    is_float = source.is_floating_point or source.is_complex
    return is_float and source.itemsize > 1 and torch.promote_types(source, wanted) != wanted


def _is_a_weight(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad
