"""Run the calls inside some functions in a wider type, and change nothing but their precision and range.

The code is not told: `x.dtype` stays the nominal type, so it picks the same branches, epsilons and random draws. A wide
value is rounded to its nominal type when a call outside those functions uses it, or when the pass ends.

Each call is also made as written, on its operands' twins. Decisions and whatever no weight feeds are taken from there.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard import _torch
from gradguard.diagnosis.sites import call_site
from gradguard.ops import all_finite
from gradguard.records.incident import Site
from gradguard.rules.wider.arithmetic import Arithmetic
from gradguard.rules.wider.decisions import Decisions, discrete_parts
from gradguard.rules.wider.evidence import Failure
from gradguard.rules.wider.functions import opened
from gradguard.rules.wider.kinds import UNROUNDED, Kind, Op, kind_of
from gradguard.rules.wider.limits import takes_a_mask
from gradguard.rules.wider.scopes import Scope, Scopes, running_functions
from gradguard.rules.wider.shaking import Shaker
from gradguard.rules.wider.twins import RAISED, Lineage, Twins, rehearsed
from gradguard.rules.wider.values import WideValues
from gradguard.tensors import all_set, flattened, floats_in, is_dense_float

Function = Callable[..., Any]
_ZERO_WITHOUT_UNDERFLOW = UNROUNDED | {"add", "radd", "sub", "sum", "mean"}


class Widening:
    """An interceptor's adapter, for one pass. A subclass says what it may widen, and hears what it has."""

    def __init__(self, scopes: Scopes, is_reference: bool, spares_twins: bool) -> None:
        """The reference takes the other side of each doubt, so that a pass which matches it depends on none.

        Its results are shaken, its data is as wide as the rest, and its decisions distrust a twin that is far off.
        One that `spares_twins` starts none for plain arithmetic, and so decides by its wide values, rounded.
        """
        self.scopes = scopes
        self.values = WideValues()
        self.twins = Twins(self.values)
        self.may_have_failed = spares_twins
        """False while each value so far is known to be finite as written."""
        self._spares_twins = spares_twins
        self._is_reference = is_reference
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._arithmetic = Arithmetic(self.values, self.twins, Shaker() if is_reference else None)
        self._decisions = Decisions(self.values, self.twins, doubts=is_reference)

    def may_widen(self, op: str) -> bool:
        return True

    def after_widening(self, scope: Scope, op: Op, result: Any) -> None:
        """Also called when a checkpoint recomputes its block."""

    def after_failing(self, site: Site) -> None:
        """Hears of each call that makes a non-finite value as written, and a finite one here."""

    def after_inheriting_a_failure(self, op: Op, result: Tensor) -> None:
        """Hears of each call whose operands had already failed as written, which hides any failure of its own."""

    def adapted(self, op: str | None, function: Function) -> Function:
        is_under_way = bool(self.values or self.twins)
        if op is None:
            return self._adapted_attribute(function) if is_under_way else function
        kind = kind_of(op)
        scope = None if kind in (Kind.HANDLE, Kind.VIEW) else self.scopes.current()
        if kind is Kind.HANDLE or not (scope or is_under_way):
            return function
        call = partial(self._call, op, scope if scope and self.may_widen(op) else None, function)
        call.__name__ = getattr(function, "__name__", op)  # type: ignore[attr-defined]
        return call

    def as_now(self, later: Function) -> Function:
        """For code that runs under `backward`, without the functions that are around it now."""
        scopes = self.scopes
        arithmetic = self._arithmetic
        around = scopes.current(for_an_op=False)
        count = arithmetic.count

        def again(*args: Any, **kwargs: Any) -> Any:
            before = scopes.around, scopes.outermost, arithmetic.count
            scopes.around = around
            scopes.outermost = sys._getframe()
            arithmetic.count = count
            try:
                return later(*args, **kwargs)
            finally:
                scopes.around, scopes.outermost, arithmetic.count = before

        return again

    def _as_a_backward(self, backward: Function) -> Function:
        again = self.as_now(backward)

        def run(*args: Any) -> Any:
            gradients = again(*args)
            self.twins.forget(floats_in(gradients))  # the engine adds to them unseen
            return gradients

        return run

    def lost_an_edit(self) -> bool:
        """Whether the code has edited an array, which as written shares a tensor's memory and here is a copy."""
        return any(array.tobytes() != before for array, before in self._arrays)

    def narrow_survivors(self) -> None:
        self.values.narrow_survivors(self._data_as_written)

    def _adapted_attribute(self, function: Function) -> Function:
        name = getattr(function, "__name__", None)
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", None)  # type: ignore[attr-defined]
            if attribute == "dtype":
                return self.values.asked_type
            return partial(self._call, "detach", None, function) if attribute in ("data", "grad") else function
        if name == "__set__":  # of `data` or `grad`, whose owner keeps its type
            return lambda owner, value: function(owner, self._like(owner, value))
        if name == "item":
            return partial(self._call, name, None, function)
        return partial(self._gradients, function) if function is torch.autograd.grad else function

    def _like(self, owner: Tensor, value: Any) -> Any:
        if not (self.values.is_wide(value) or (self.values.is_wide(owner) and is_dense_float(value))):
            return value
        source = self._data_as_written(value)
        return self.values.mark(source.to(owner.dtype), self.values.nominal(owner))

    def _gradients(self, function: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = function(outputs, inputs, *args, **kwargs)
        for gradient, each in zip(gradients, inputs, strict=True):
            if is_dense_float(gradient) and self.values.is_wide(each):
                self.values.mark(gradient, self.values.nominal(each))
        self._pass_failures_on(floats_in(outputs), gradients)
        return gradients

    def _pass_failures_on(self, operands: list[Tensor], result: Any) -> None:
        """For a call that cannot be made twice. As written, it is taken to make nothing finite of what is not."""
        lineage = self.twins.lineage(operands)
        for each in floats_in(result) if lineage.failures else ():
            self.twins.keep(each, torch.full_like(each, torch.nan), lineage)

    def _call(self, name: str, scope: Scope | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        op = Op(name, function, args, kwargs)
        is_touched = any(self.values.is_wide(each) or each in self.twins for each in op.operands)
        if scope is None and not is_touched:
            return op.run()
        if op.kind is Kind.VIEW and not any(isinstance(each, torch.dtype) for each in op.leaves):
            return self._view(op)
        if op.is_collective:
            return self._collective(op, scope and scope[1])
        if op.kind is Kind.SCRIPT:
            result = self._decisions.make(op)
            self._pass_failures_on(op.operands, result)
            return result
        result = self._compute(op, scope and scope[1])
        if scope:
            self.after_widening(scope, op, result)
        return result

    def _view(self, op: Op) -> Any:
        """`reshape` and indexing may copy."""
        result = op.run()
        results = floats_in(result)
        if op.args and self.values.is_wide(op.args[0]):
            for each in results:
                self.values.mark(each, self.values.nominal(op.args[0]))
        is_a_copy = op.name != "detach" and any(each not in self.twins for each in results)
        if is_a_copy and op.args and op.args[0] in self.twins:
            self._keep_twins(op, result, rehearsed(op, self.twins.value), self.twins.lineage(op.operands[:1]))
        return result

    def _collective(self, op: Op, width: torch.dtype | None) -> Any:
        """It cannot be made twice."""
        is_of_one_type = len({each.dtype for each in op.operands}) < 2
        result = op.run() if is_of_one_type else self._arithmetic.run(op, width)
        self.twins.forget(op.operands)
        return result

    def _compute(self, op: Op, width: torch.dtype | None) -> Any:
        if op.target is not None:  # its other names must see the edit, so it keeps the width that it has
            width = op.target.dtype.to_real() if self.values.is_wide(op.target) else None
            if width is None:
                self.values.forget_copies()
        if op.kind is Kind.FRESH or not (op.operands or op.kind is Kind.CAST):
            return self._arithmetic.run(op, width)
        if width and op.kind in (Kind.FILL, Kind.DROPOUT) and op.args and is_dense_float(op.args[0]):
            return self._draw(op, width)
        if op.target is not None and not floats_in(op.target):
            return self._decisions.make(op)
        lineage = self.twins.lineage(floats_in(op.args[:1]) if op.kind is Kind.CAST else op.operands)
        if not self._is_reference and (width is None or not lineage.is_data):
            op = self._with_data_as_written(op)
        if op.kind is Kind.FUNCTION:
            return self._arithmetic.run(opened(op, self, self._as_a_backward), width)
        if width is None and not any(each in self.twins for each in op.operands):
            return self._arithmetic.run(op, None)
        if self._spares_twins and self._is_plain(op):
            result = self._arithmetic.run(op, width)
            if not discrete_parts(result):
                return result
        return self._compute_with_twin(op, width, lineage)

    def _is_plain(self, op: Op) -> bool:
        """Whether its result has its operands' nominal type, and it could be run again."""
        if op.kind is not Kind.ARITHMETIC or op.jumps or op.target is not None or op.may_write_unseen:
            return False
        device = op.operands[0].device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return False
        types = {*map(self.values.nominal, op.operands), *(each for each in op.leaves if isinstance(each, torch.dtype))}
        return len(types) == 1

    def _compute_with_twin(self, op: Op, width: torch.dtype | None, lineage: Lineage) -> Any:
        for target in floats_in(op.target):
            self.twins.prepare_for_edit(target)
        is_a_step = op.jumps or op.kind in (Kind.NARROW, Kind.VIEW)
        # A decision reads its target's twin, so it goes before the twin's own edit.
        decided = self._decisions.make(op) if is_a_step and op.target is not None else None
        written = rehearsed(op, self.twins.value)
        if decided is not None:
            result = self._assign(op.target, decided)
        elif is_a_step or self._selects_otherwise(op, written):
            result = self._decide(op, width, written)
        else:
            result = self._arithmetic.run(op, width, written)
        self._keep_twins(op, result, written, lineage)
        return result

    def _draw(self, op: Op, width: torch.dtype) -> Any:
        """The random numbers are drawn in the nominal type, and then applied."""
        first, *rest = op.args
        nominal = self.values.nominal(first)
        if op.kind is Kind.FILL:
            blank = torch.empty_like(first, dtype=nominal)
            drawn = self._compute(op.with_arguments((blank, *rest), op.kwargs), None)
            return self._compute(Op("copy_", Tensor.copy_, (first, drawn), {}), width)
        ones = torch.ones_like(first, dtype=nominal)
        mask = op.function(ones, *rest, **op.kwargs)
        if mask is not ones:
            return self._compute(Op("mul", Tensor.mul, (first, mask), {}), width)
        is_switched_off = not _torch.version(ones)
        return first if is_switched_off else self._compute(Op("mul_", Tensor.mul_, (first, mask), {}), width)

    def _data_as_written(self, value: Any) -> Any:
        return self.twins.value(value).clone() if self.twins.is_data(value) else value

    def _with_data_as_written(self, op: Op) -> Op:
        """Data is computed wide only in case it fails. Where it meets a weight without having failed, that is over."""
        targets = floats_in(op.target)
        for target in filter(self.twins.is_data, targets):
            self.twins.take_over(target)
        if op.kind is Kind.CAST or not any(map(self.twins.is_data, op.operands)):
            return op
        return op.with_operands(lambda each: each if any(each is t for t in targets) else self._data_as_written(each))

    def _selects_otherwise(self, op: Op, written: Any) -> bool:
        """Whether the call is a decision that its wide operands cannot be left to make."""
        if not discrete_parts(written) or op.target is not None or not op.operands:
            return False
        return not floats_in(written) or not self._decisions.selects_alike(op)

    def _decide(self, op: Op, width: torch.dtype | None, written: Any) -> Any:
        result = self._decisions.make(op)
        if isinstance(result, np.ndarray):
            self._arrays.append((result, result.tobytes()))
        for each, twin in zip(floats_in(result), floats_in(written), strict=False):
            self.values.mark(each, twin.dtype)
        return self._arithmetic.widened_results(result, width) if width else result

    def _assign(self, target: Any, values: Any) -> Any:
        for each, new in zip(flattened(target), flattened(values), strict=True):
            each.resize_(new.shape).copy_(new) if each.shape != new.shape else each.copy_(new)
        return target

    def _keep_twins(self, op: Op, result: Any, written: Any, lineage: Lineage) -> None:
        with _torch.without_dispatch_modes():
            for target in floats_in(op.target):
                twin = self.twins.value(target)
                if written is RAISED and target in self.twins:
                    twin.fill_(torch.nan)
                self.twins.relabel(target, self._lineage_of(op, target, twin, lineage, is_an_edit=True))
            results = floats_in(result)
            twins = floats_in(written)
            if written is RAISED:
                twins = [torch.full_like(each, torch.nan, dtype=self.values.nominal(each)) for each in results]
            if op.target is not None or len(twins) != len(results):
                return
            read = {each.untyped_storage() for each in op.operands}
            lent = {self.twins.value(each).untyped_storage() for each in op.operands if each in self.twins}
            for each, twin in zip(results, twins, strict=True):
                if each.untyped_storage() not in read and twin.shape == each.shape:
                    is_ours = len(twins) == 1 and twin.untyped_storage() not in read | lent
                    self.twins.keep(each, twin, self._lineage_of(op, each, twin, lineage), is_ours)

    def _lineage_of(self, op: Op, result: Tensor, twin: Tensor, operands: Lineage, is_an_edit: bool = False) -> Lineage:
        """An edit may cover only a part of the memory that shares the lineage, so it clears no failure."""
        if operands.failures and not operands.has_false_zeros and _may_shrink_to_zero(op):
            operands = replace(operands, has_false_zeros=bool(((twin == 0) & (result != 0)).any()))
        if not all_finite(twin):
            self.may_have_failed = True
            if operands.failures:
                self.after_inheriting_a_failure(op, result)
                return operands
            if (result.detach().isfinite() & ~twin.isfinite()).any():
                failure = Failure(call_site(op.name), running_functions(self.scopes.outermost), self.may_widen(op.name))
                self.after_failing(failure.site)
                return replace(operands, is_data=False, failures=frozenset({failure}))
        elif operands.failures and not is_an_edit:
            return replace(operands, failures=frozenset())
        return replace(operands, is_data=False) if operands.is_data and _left_the_range(op, result, twin) else operands


def _may_shrink_to_zero(op: Op) -> bool:
    return not op.jumps and op.name.rstrip("_") not in _ZERO_WITHOUT_UNDERFLOW


def _left_the_range(op: Op, result: Tensor, twin: Tensor) -> bool:
    """Of a result that is finite as written: it underflowed there, or it is a mask that has been lifted."""
    if _may_shrink_to_zero(op) and not all_set(twin) and ((twin == 0) & (result != 0)).any():
        return True
    return takes_a_mask(op.name) and bool((result.to(twin.dtype).isinf() & twin.isfinite()).any())
