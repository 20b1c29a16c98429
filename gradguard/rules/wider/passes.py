"""Wider at work in one replay: it widens the plan's scopes, and gathers the evidence that the rule asks for."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from gradguard import _torch
from gradguard.diagnosis.backward_trace import BackwardTrace
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Invocation
from gradguard.diagnosis.sites import call_site
from gradguard.monkeypatch import patched
from gradguard.ops import all_finite
from gradguard.records.incident import Site
from gradguard.repair.backward import Backward
from gradguard.repair.context import Pass
from gradguard.repair.grid_check import raises_alarm
from gradguard.repair.rule import Hooks
from gradguard.rules.wider import refusals
from gradguard.rules.wider.evidence import Ranges
from gradguard.rules.wider.kinds import TORCHSCRIPT
from gradguard.rules.wider.limits import overflows
from gradguard.rules.wider.op_call import OpCall
from gradguard.rules.wider.scopes import Scope, Scopes, enclosing_functions
from gradguard.rules.wider.suspects import TrueZeros, born_in
from gradguard.rules.wider.transforms import TransformWatch
from gradguard.rules.wider.twins import rehearsed
from gradguard.rules.wider.underflow import UnderflowShaker
from gradguard.rules.wider.uses import FAILED, REFERENCE, RUN_IN, SPARE_TWINS, WATCH
from gradguard.rules.wider.widening import Widening
from gradguard.tensors import floats_in


class WidePass(Hooks):
    """Widens the plan's scopes, if it has any. In a traced pass, it also notes which calls a wider type might cure."""

    def __init__(self, run: Pass, rule: str) -> None:
        super().__init__(run)
        widths = {site: width for width, use in RUN_IN.items() for site in run.plan[use]}
        self._widening = _ReportingWidening(run, rule, Scopes(widths)) if widths else None
        self._zeros = TrueZeros() if run.trace else None
        if run.trace:
            run.report.notes_of(Ranges).nan_inputs = {
                path for path, (bad, _) in run.trace.inputs.items() if bad.has_nan
            }

    @contextmanager
    def around(self) -> Iterator[None]:
        widening = self._widening
        if widening is None:
            yield
            return
        # The frame that runs the pass: above this one are only the context manager's and the exit stack's.
        widening.scopes.outermost = sys._getframe(3)
        try:
            with (
                patched(self.run.interceptor, "adapter", widening),
                _torch.scripts_rerouted(self._script),
                widening.values.marking_new_weights(),
                self._watch_of_transforms(widening),
                self._shaker_of_underflows(widening),
            ):
                yield
        finally:
            widening.scopes.outermost = None
            if widening.lost_an_edit():
                self.run.report.notes_of(Ranges).blind_spot = refusals.EDITED_THROUGH_NUMPY
            with self.run.interceptor.paused():
                widening.narrow_survivors()

    def _watch_of_transforms(self, widening: Widening) -> AbstractContextManager[object]:
        if not self.run.plan[REFERENCE] or widening.scopes.around is None:
            return nullcontext()
        return TransformWatch(widening.values, widening.scopes.around[1], self.run.report.notes_of(Ranges))

    def _shaker_of_underflows(self, widening: Widening) -> AbstractContextManager[object]:
        if not self.run.plan[REFERENCE] or widening.scopes.around is None:
            return nullcontext()
        return UnderflowShaker(widening.scopes.around[1])

    def _script(self, script: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Hand the widening a call of TorchScript, whose ops the interceptor cannot see."""
        interceptor = self.run.interceptor
        if self._widening is None or not interceptor.is_listening():
            return script(*args, **kwargs)
        with interceptor.paused():
            return self._widening.adapted(TORCHSCRIPT, script)(*args, **kwargs)

    def before_backward(self, backward: Backward) -> None:
        """Note the failures that have reached the loss, and drop what backward is about to make stale."""
        widening = self._widening
        if widening is None or not backward.request.accumulate_grad:
            return
        losses = floats_in(backward.request.roots)
        self.run.report.notes_of(Ranges).failures |= widening.twins.lineage(losses).failures
        gradients = floats_in([parameter.grad for parameter in self.run.parameters])
        widening.twins.forget(gradients)  # backward adds to them unseen
        widening.values.forget_copies()  # an optimizer may step next

    @torch.no_grad()  # or a checkpointed block would save more tensors than its recomputation does
    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        """Sort each call of a traced pass into those that a wider type might cure, and the others."""
        if self._zeros is None or self.run.trace is None or self.run.interceptor.recomputing:
            return
        ranges = self.run.report.notes_of(Ranges)
        ranges.sizes.update(tensor.dtype.to_real().itemsize for tensor in (*invocation.inputs, *floats_in(result)))
        born = born_in(invocation, result)
        is_at_a_pole = self._zeros.is_at_a_pole(invocation, born)
        chain = enclosing_functions(self.run.trace.outermost)
        if born is not None and not is_at_a_pole and invocation.inputs:
            ranges.suspect.setdefault(call.site, set()).add(chain)
        else:
            ranges.callers.setdefault(call.site, set()).add(chain)
            if is_at_a_pole or born is not None or invocation.bad_inputs or invocation.bad_literals:
                ranges.settled.add(call.site)
        self._zeros.add(invocation, result)


class SurveyPass(Hooks):
    """Finds where the non-finite gradients of a finite loss begin, at a part of a trace's cost."""

    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._backward_traces: list[BackwardTrace] = []
        self._hooks = ExitStack()

    @contextmanager
    def around(self) -> Iterator[None]:
        with self._hooks:
            yield
        births = (node for backward_trace in self._backward_traces for node in backward_trace.births())
        for call in map(self.run.node_index.calls.get, births):
            site = call.site if call and "exact" in call.accepted else None
            self.run.report.notes_of(Ranges).bad_slopes.add(site)

    def before_backward(self, backward: Backward) -> None:
        # After a non-finite loss, non-finite gradients only follow from it.
        if backward.request.accumulate_grad and all_finite(floats_in(backward.request.roots)):
            backward_trace = BackwardTrace(backward.graph, raises_alarm)
            self._backward_traces.append(backward_trace)
            self._hooks.enter_context(backward_trace.watching())


class _ReportingWidening(Widening):
    """A widening that keeps to the policy, and writes what it does and finds into the pass's report."""

    def __init__(self, run: Pass, rule: str, scopes: Scopes) -> None:
        super().__init__(scopes, is_reference=bool(run.plan[REFERENCE]), spares_twins=bool(run.plan[SPARE_TWINS]))
        self._run = run
        self._rule = rule
        self._too_large = WeakSet[UntypedStorage]()

    def may_widen(self, op: str) -> bool:
        return "exact" in self._run.context.permissions.here(call_site(op))

    def after_widening(self, scope: Scope, op: OpCall, result: Any) -> None:
        run = self._run
        if run.interceptor.recomputing or _torch.inside_backward():
            return
        site, width = scope
        if (RUN_IN[width], site) not in run.report.entries:
            run.report.entries |= {(RUN_IN[width], site), *((WATCH, watched) for watched in run.plan[WATCH])}
            run.report.rules[site].add(self._rule)
        if run.plan[REFERENCE] and self.may_have_failed and self._overflows(op, result):
            run.report.notes_of(Ranges).overflows.add(enclosing_functions(self.scopes.outermost))

    def after_failing(self, site: Site) -> None:
        run = self._run
        if run.interceptor.recomputing or _torch.inside_backward():
            return
        run.report.notes_of(Ranges).failed_sites.add(site)
        if run.trace:
            run.report.entries.add((FAILED, site))

    def after_inheriting_a_failure(self, op: OpCall, result: Tensor) -> None:
        if self._run.trace and self._would_fail_by_itself(op, result):
            self.after_failing(call_site(op.name))

    def _would_fail_by_itself(self, op: OpCall, result: Tensor) -> bool:
        """Whether the call would fail once all that comes before it is fixed."""

        def rounded(tensor: Tensor) -> Tensor:
            return tensor.detach().to(self.values.nominal(tensor), copy=True)

        if op.target is not None:  # its operand is gone, so any overflow may be its own
            return overflows(result, self.values.nominal(result))
        if not all_finite(result) or not all_finite([*map(rounded, op.operands)]):
            return False
        return not all_finite(floats_in(rehearsed(op, rounded)))

    def _overflows(self, op: OpCall, result: Any) -> bool:
        """Whether the call has made or read a value that is too large for its nominal type."""
        with _torch.without_dispatch_modes():
            results = floats_in(result if op.target is None else op.target)
            for output in results:
                if overflows(output, self.values.nominal(output)):
                    self._too_large.add(output.untyped_storage())
        return any(tensor.untyped_storage() in self._too_large for tensor in (*op.operands, *results))
