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
from gradguard.rules.wider.kinds import UNROUNDED, Kind, kind_of
from gradguard.rules.wider.limits import takes_a_mask
from gradguard.rules.wider.op_call import OpCall
from gradguard.rules.wider.scopes import Scope, Scopes, enclosing_functions
from gradguard.rules.wider.shaking import Shaker
from gradguard.rules.wider.twins import RAISED, Lineage, Twins, rehearsed
from gradguard.rules.wider.values import WideValues
from gradguard.tensors import all_set, flattened, floats_in, is_dense_float

Function = Callable[..., Any]
_ZERO_WITHOUT_UNDERFLOW = UNROUNDED | {"add", "radd", "sub", "sum", "mean"}


class Widening:
    """An interceptor's adapter, for one pass. A subclass says what it may widen, and hears what it has."""

    def __init__(self, scopes: Scopes, is_reference: bool, spares_twins: bool) -> None:
        """Prepare to widen these scopes.

        Args:
            is_reference: Take the other side of each doubt, so that a pass which matches this one depends on none.
                Results are shaken, data is as wide as the rest, and decisions distrust a twin that is far off.
            spares_twins: Start none for plain arithmetic, and so decide by the wide values, rounded.
        """
        self.scopes = scopes
        self.values = WideValues()
        self.twins = Twins(self.values)
        self.may_have_failed = spares_twins
        """False while each value so far is known to be finite as written."""
        self._spares_twins = spares_twins
        self._is_reference = is_reference
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        """Each array that the code has been handed, with what it held then."""
        self._arithmetic = Arithmetic(self.values, self.twins, Shaker() if is_reference else None)
        self._decisions = Decisions(self.values, self.twins, doubts=is_reference)

    # For a subclass.

    def may_widen(self, op: str) -> bool:
        return True

    def after_widening(self, scope: Scope, op: OpCall, result: Any) -> None:
        """Hears of each call that was computed inside a scope, also when a checkpoint recomputes its block."""

    def after_failing(self, site: Site) -> None:
        """Hears of each call that makes a non-finite value as written, and a finite one here."""

    def after_inheriting_a_failure(self, op: OpCall, result: Tensor) -> None:
        """Hears of each call whose operands had already failed as written, which hides any failure of its own."""

    # For the interceptor and the pass.

    def adapted(self, op: str | None, function: Function) -> Function:
        """What to call in a function's place. `op` is None for what is no op, such as reading an attribute."""
        is_under_way = bool(self.values or self.twins)
        if op is None:
            return self._adapted_attribute(function) if is_under_way else function
        kind = kind_of(op)
        scope = None if kind in (Kind.HANDLE, Kind.VIEW) else self.scopes.current()
        if kind is Kind.HANDLE or not (scope or is_under_way):
            return function
        if scope and not self.may_widen(op):
            scope = None
        call = partial(self._call, op, scope, function)
        call.__name__ = getattr(function, "__name__", op)  # type: ignore[attr-defined]
        return call

    def as_now(self, later: Function) -> Function:
        """Wrap code that will run under `backward`, so that it has the scope and the noise that it would have now.

        By then, the functions that are around it now have returned.
        """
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
        """Wrap the `backward` of an `autograd.Function`, so that it runs in the width of its `forward`."""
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
        """Give all that outlives the pass its nominal type."""
        self.values.narrow_survivors(self._data_as_written)

    # What is no op.

    def _adapted_attribute(self, function: Function) -> Function:
        """Adapt the uses of `dtype`, `data`, `grad`, `item` and `autograd.grad`, and leave any other as it is."""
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
        """A value that is assigned to an attribute of `owner`, in the owner's real and nominal types."""
        goes_into_a_wide_owner = self.values.is_wide(owner) and is_dense_float(value)
        if not (self.values.is_wide(value) or goes_into_a_wide_owner):
            return value
        source = self._data_as_written(value)
        return self.values.mark(source.to(owner.dtype), self.values.nominal(owner))

    def _gradients(self, function: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `autograd.grad`, and give the gradient of each wide input that input's nominal type."""
        gradients = function(outputs, inputs, *args, **kwargs)
        for gradient, tensor in zip(gradients, inputs, strict=True):
            if is_dense_float(gradient) and self.values.is_wide(tensor):
                self.values.mark(gradient, self.values.nominal(tensor))
        self._pass_failures_on(floats_in(outputs), gradients)
        return gradients

    def _pass_failures_on(self, operands: list[Tensor], result: Any) -> None:
        """Give the results of a call that cannot be made twice twins of NaN, if an operand has failed as written.

        Such a call is taken to make nothing finite of what is not.
        """
        lineage = self.twins.lineage(operands)
        if not lineage.failures:
            return
        for output in floats_in(result):
            self.twins.keep(output, torch.full_like(output, torch.nan), lineage)

    # Ops. A width of None stands for the nominal types, and `written` is the call's result as written.

    def _call(self, name: str, scope: Scope | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run one call in the way that its kind needs. Outside any scope, it may still get a wide operand."""
        op = OpCall(name, function, args, kwargs)
        is_touched = any(self.values.is_wide(operand) or operand in self.twins for operand in op.operands)
        if scope is None and not is_touched:
            return op.run()
        if op.kind is Kind.VIEW and not any(isinstance(leaf, torch.dtype) for leaf in op.leaves):
            return self._view(op)
        width = scope[1] if scope else None
        if op.is_collective:
            return self._collective(op, width)
        if op.kind is Kind.SCRIPT:
            result = self._decisions.make(op)
            self._pass_failures_on(op.operands, result)
            return result
        result = self._compute(op, width)
        if scope:
            self.after_widening(scope, op, result)
        return result

    def _view(self, op: OpCall) -> Any:
        """Run a view. `reshape` and indexing may copy, and a copy needs a mark and a twin of its own."""
        result = op.run()
        results = floats_in(result)
        if op.args and self.values.is_wide(op.args[0]):
            for output in results:
                self.values.mark(output, self.values.nominal(op.args[0]))
        is_a_copy = op.name != "detach" and any(output not in self.twins for output in results)
        if is_a_copy and op.args and op.args[0] in self.twins:
            self._keep_twins(op, result, rehearsed(op, self.twins.value), self.twins.lineage(op.operands[:1]))
        return result

    def _collective(self, op: OpCall, width: torch.dtype | None) -> Any:
        """Run a collective, once only, since the other ranks make it once. So its operands lose their twins."""
        is_of_one_type = len({operand.dtype for operand in op.operands}) < 2
        result = op.run() if is_of_one_type else self._arithmetic.run(op, width)
        self.twins.forget(op.operands)
        return result

    def _compute(self, op: OpCall, width: torch.dtype | None) -> Any:
        """Run a call that computes values, and give its results twins where they need them."""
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

        # A cast's other operand, as that of `type_as`, only gives the type.
        sources = floats_in(op.args[:1]) if op.kind is Kind.CAST else op.operands
        lineage = self.twins.lineage(sources)
        if not self._is_reference and (width is None or not lineage.is_data):
            op = self._with_data_as_written(op)
        if op.kind is Kind.FUNCTION:
            return self._arithmetic.run(opened(op, self, self._as_a_backward), width)
        if width is None and not any(operand in self.twins for operand in op.operands):
            return self._arithmetic.run(op, None)
        if self._spares_twins and self._is_plain(op):
            result = self._arithmetic.run(op, width)
            if not discrete_parts(result):
                return result
        return self._compute_with_twin(op, width, lineage)

    def _is_plain(self, op: OpCall) -> bool:
        """Whether its result has its operands' nominal type, and it could be run again."""
        if op.kind is not Kind.ARITHMETIC or op.jumps or op.target is not None or op.may_write_unseen:
            return False
        device = op.operands[0].device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return False
        types = {*map(self.values.nominal, op.operands), *(leaf for leaf in op.leaves if isinstance(leaf, torch.dtype))}
        return len(types) == 1

    def _compute_with_twin(self, op: OpCall, width: torch.dtype | None, lineage: Lineage) -> Any:
        """Run the call as written, and then as a decision or as wide arithmetic."""
        for target in floats_in(op.target):
            self.twins.prepare_for_edit(target)
        is_a_decision = op.jumps or op.kind in (Kind.NARROW, Kind.VIEW)
        # A decision reads its target's twin, so it goes before the twin's own edit.
        decided = self._decisions.make(op) if is_a_decision and op.target is not None else None
        written = rehearsed(op, self.twins.value)
        if decided is not None:
            result = self._assign(op.target, decided)
        elif is_a_decision or self._selects_otherwise(op, written):
            result = self._decide(op, width, written)
        else:
            result = self._arithmetic.run(op, width, written)
        self._keep_twins(op, result, written, lineage)
        return result

    def _draw(self, op: OpCall, width: torch.dtype) -> Any:
        """Run a dropout or a random fill. The numbers are drawn in the nominal type, and then applied wide."""
        first, *rest = op.args
        nominal = self.values.nominal(first)
        if op.kind is Kind.FILL:
            blank = torch.empty_like(first, dtype=nominal)
            drawn = self._compute(op.with_arguments((blank, *rest), op.kwargs), None)
            return self._compute(OpCall("copy_", Tensor.copy_, (first, drawn), {}), width)
        ones = torch.ones_like(first, dtype=nominal)
        mask = op.function(ones, *rest, **op.kwargs)
        if mask is not ones:
            return self._compute(OpCall("mul", Tensor.mul, (first, mask), {}), width)
        # It has returned its operand, so it either works in place or does nothing.
        is_switched_off = not _torch.version(ones)
        return first if is_switched_off else self._compute(OpCall("mul_", Tensor.mul_, (first, mask), {}), width)

    def _data_as_written(self, value: Any) -> Any:
        """A copy of a value's twin, if that can stand in for it. Otherwise the value itself."""
        return self.twins.value(value).clone() if self.twins.is_data(value) else value

    def _with_data_as_written(self, op: OpCall) -> OpCall:
        """The call with twins in place of its data.

        Data is computed wide only in case it fails. Where it meets a weight without having failed, that is over.
        """
        targets = floats_in(op.target)
        for target in filter(self.twins.is_data, targets):
            self.twins.take_over(target)
        if op.kind is Kind.CAST or not any(map(self.twins.is_data, op.operands)):
            return op

        def as_written(value: Any) -> Any:
            is_a_target = any(value is target for target in targets)
            return value if is_a_target else self._data_as_written(value)

        return op.with_operands(as_written)

    def _selects_otherwise(self, op: OpCall, written: Any) -> bool:
        """Whether the call is a decision that its wide operands cannot be left to make."""
        if not discrete_parts(written) or op.target is not None or not op.operands:
            return False
        return not floats_in(written) or not self._decisions.selects_alike(op)

    def _decide(self, op: OpCall, width: torch.dtype | None, written: Any) -> Any:
        """Run the call as a decision, and widen its float results again."""
        result = self._decisions.make(op)
        if isinstance(result, np.ndarray):
            self._arrays.append((result, result.tobytes()))
        for output, twin in zip(floats_in(result), floats_in(written), strict=False):
            self.values.mark(output, twin.dtype)
        return self._arithmetic.widened_results(result, width) if width else result

    def _assign(self, target: Any, values: Any) -> Any:
        """Write a decision's values to its target, which is resized as an argument `out` would be."""
        for tensor, new in zip(flattened(target), flattened(values), strict=True):
            if tensor.shape != new.shape:
                tensor.resize_(new.shape)
            tensor.copy_(new)
        return target

    # Twins and their lineage.

    def _keep_twins(self, op: OpCall, result: Any, written: Any, lineage: Lineage) -> None:
        """Store what the call gave as written. A call that raised as written counts as having given NaN."""
        with _torch.without_dispatch_modes():
            for target in floats_in(op.target):  # the run as written has already edited their twins
                twin = self.twins.value(target)
                if written is RAISED and target in self.twins:
                    twin.fill_(torch.nan)
                self.twins.relabel(target, self._lineage_of(op, target, twin, lineage, is_an_edit=True))

            results = floats_in(result)
            twins = floats_in(written)
            if written is RAISED:
                twins = [torch.full_like(output, torch.nan, dtype=self.values.nominal(output)) for output in results]
            if op.target is not None or len(twins) != len(results):
                return
            read = {operand.untyped_storage() for operand in op.operands}
            lent = {self.twins.value(operand).untyped_storage() for operand in op.operands if operand in self.twins}
            for output, twin in zip(results, twins, strict=True):
                if output.untyped_storage() not in read and twin.shape == output.shape:
                    is_ours = len(twins) == 1 and twin.untyped_storage() not in read | lent
                    self.twins.keep(output, twin, self._lineage_of(op, output, twin, lineage), is_ours)

    def _lineage_of(
        self, op: OpCall, result: Tensor, twin: Tensor, operands: Lineage, is_an_edit: bool = False
    ) -> Lineage:
        """The lineage of one result, given that of the operands. This is where a failure is noticed.

        An edit may cover only a part of the memory that shares the lineage, so it clears no failure.
        """
        if operands.failures and not operands.has_false_zeros and _may_shrink_to_zero(op):
            operands = replace(operands, has_false_zeros=bool(((twin == 0) & (result != 0)).any()))
        if not all_finite(twin):
            self.may_have_failed = True
            if operands.failures:
                self.after_inheriting_a_failure(op, result)
                return operands
            if (result.detach().isfinite() & ~twin.isfinite()).any():
                failure = Failure(
                    call_site(op.name), enclosing_functions(self.scopes.outermost), self.may_widen(op.name)
                )
                self.after_failing(failure.site)
                return replace(operands, is_data=False, failures=frozenset({failure}))
        elif operands.failures and not is_an_edit:
            return replace(operands, failures=frozenset())
        if operands.is_data and _left_the_range(op, result, twin):
            return replace(operands, is_data=False)
        return operands


def _may_shrink_to_zero(op: OpCall) -> bool:
    """Whether a zero in the call's result may stand for a value that is merely small."""
    return not op.jumps and op.name.rstrip("_") not in _ZERO_WITHOUT_UNDERFLOW


def _left_the_range(op: OpCall, result: Tensor, twin: Tensor) -> bool:
    """Whether a result that is finite as written has underflowed there, or is a mask that has been lifted."""
    if _may_shrink_to_zero(op) and not all_set(twin) and ((twin == 0) & (result != 0)).any():
        return True
    return takes_a_mask(op.name) and bool((result.to(twin.dtype).isinf() & twin.isfinite()).any())
