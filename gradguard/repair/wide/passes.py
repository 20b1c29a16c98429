"""Wider at work in one pass: it widens the plan's scopes, and in a traced pass it gathers evidence."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Invocation, is_pointwise
from gradguard.diagnosis.sites import call_site
from gradguard.incident import Site
from gradguard.ops import all_finite
from gradguard.patching import patched
from gradguard.repair.backward import Backward
from gradguard.repair.plan import Use
from gradguard.repair.rule import Hooks
from gradguard.repair.scene import Pass
from gradguard.repair.wide.divisors import MAY_DIVIDE, divisor_of, spoiled
from gradguard.repair.wide.kinds import target_of
from gradguard.repair.wide.scopes import Scope, Scopes, running_functions
from gradguard.repair.wide.shaking import Shaker
from gradguard.repair.wide.suspects import TrueZeros, born_in
from gradguard.repair.wide.widening import Args, Function, Kwargs, Widening
from gradguard.tensors import floats_in, is_dense_float, mapped

RUN_IN = {
    torch.float32: Use("in_float32", intercepts=False, changes_values=True, needs_replay=True),
    torch.float64: Use("in_float64", intercepts=False, changes_values=True, needs_replay=True),
}
"""The site is a function, or the whole step."""
WATCH = Use("was_too_narrow", intercepts=False, is_swap=False, needs_replay=True)
"""The site is a culprit. It shows whether a later step still needs the wider type."""
SHAKE = Use("shake", intercepts=False, is_swap=False, needs_replay=True)
"""For trials only."""


class WidePass(Hooks):
    def __init__(self, run: Pass, rule: str) -> None:
        super().__init__(run)
        widths = {site: width for width, use in RUN_IN.items() for site in run.plan[use]}
        self._widening = _Noting(run, rule, Scopes(widths)) if widths else None
        self._zeros = TrueZeros() if run.trace else None
        if run.trace:
            run.findings.ranges.nan_inputs = {path for path, (bad, _) in run.trace.inputs.items() if bad.has_nan}

    @contextmanager
    def around(self) -> Iterator[None]:
        if (widening := self._widening) is None:
            yield
            return
        # The frame that runs the pass: above this one are only the context manager's and the exit stack's.
        widening.scopes.outermost = sys._getframe(3)
        try:
            with patched(self.run.interceptor, "adapter", widening):
                yield
        finally:
            widening.scopes.outermost = None
            with self.run.interceptor.paused():
                widening.values.narrow_survivors()

    def before_backward(self, backward: Backward) -> None:
        if self._widening and backward.request.accumulate_grad:  # an optimizer may step next
            self._widening.values.forget_copies()

    @torch.no_grad()  # or a checkpointed block would save more tensors than its recomputation does
    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        if self._zeros is None or self.run.trace is None or self.run.interceptor.recomputing:
            return
        found, born = self.run.findings.ranges, born_in(invocation, result)
        found.sizes.update(each.dtype.to_real().itemsize for each in (*invocation.inputs, *floats_in(result)))
        is_at_a_pole = self._zeros.is_at_a_pole(invocation, born)
        hides_one = self._widening is not None and call.site in self._widening.infinite_divisors
        if hides_one or (born is not None and not is_at_a_pole and invocation.inputs):
            found.suspect.setdefault(call.site, set()).add(running_functions(self.run.trace.outermost))
        else:
            found.callers.setdefault(call.site, set()).add(running_functions(self.run.trace.outermost))
            if is_at_a_pole or born is not None or invocation.bad_inputs or invocation.bad_literals:
                found.settled.add(call.site)
        self._zeros.add(invocation, result)


class _Noting(Widening):
    def __init__(self, run: Pass, rule: str, scopes: Scopes) -> None:
        super().__init__(scopes, Shaker() if run.plan[SHAKE] else None)
        self._run, self._rule, self._watched = run, rule, run.plan[WATCH]
        self._watched_ops = {site.op for site in self._watched}
        self._watch_entries = {(WATCH, site) for site in self._watched}
        self._has_widened = False
        self.infinite_divisors: set[Site] = set()

    def adapted(self, op: str | None, function: Function) -> Function:
        call = super().adapted(op, function)
        if op not in MAY_DIVIDE or self.scopes.around or self._run.interceptor.recomputing:
            return call
        checked = partial(self._dividing, op, function, call)
        checked.__name__ = getattr(function, "__name__", op)  # type: ignore[attr-defined]
        return checked

    def _dividing(self, op: str, function: Function, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        """An infinite divisor spoils the gradient, so that the step is held to the reference again."""
        divisor, is_infinite = divisor_of(function, args, kwargs), False
        if is_dense_float(divisor) and divisor.requires_grad:
            with _torch.without_dispatch_modes():  # selective checkpointing counts the ops that it sees
                seen = divisor.detach() if self.scopes.current() else divisor.detach().to(self.values.nominal(divisor))
                is_infinite = not all_finite(seen) and bool(seen.isinf().any())
        result = call(*args, **kwargs)
        if is_infinite and isinstance(result, Tensor) and result.grad_fn is not None:
            self.infinite_divisors.add(call_site(op))
            result.grad_fn.register_hook(lambda gradients, _: spoiled(gradients) if self._has_widened else None)
        return result

    def may_widen(self, op: str) -> bool:
        return "exact" in self._run.scene.permissions.here(call_site(op))

    def after_widening(self, scope: Scope, op: str, function: Function, args: Args, kwargs: Kwargs, out: Any) -> None:
        """Any widening subjects the step to the bound. It counts as a repair only if it is seen to be needed."""
        run, (site, width) = self._run, scope
        entry, findings, self._has_widened = (RUN_IN[width], site), run.findings, True
        if entry in findings.entries or run.interceptor.recomputing:
            return
        findings.entries |= self._watch_entries or {(WATCH, site)}
        if run.is_replay:
            findings.entries.add(entry)
            findings.rules[site].add(self._rule)
        elif op in self._watched_ops and call_site(op) in self._watched:
            try:
                if (failed := self._failure_as_written(op, function, args, kwargs, out)) is not None:
                    findings.note(*entry, "exact", failed)
            except Exception as error:
                findings.errors.append(repr(error))

    def _failure_as_written(self, op: str, function: Function, args: Args, kwargs: Kwargs, out: Any) -> Tensor | None:
        """The mask of what would not be finite in the nominal type: a result, or a pointwise op's slope."""
        for wide in map(Tensor.detach, floats_in(out)):
            narrow = wide.to(self.values.nominal(wide))
            if not all_finite(narrow) and (failed := ~narrow.isfinite() & wide.isfinite()).any():
                return failed
        if (
            not (is_pointwise(op) and is_dense_float(out))
            or out.is_complex()
            or target_of(op, args, kwargs) is not None
        ):
            return None
        leaves: list[Tensor] = []

        def narrowed(value: Any) -> Any:
            if not is_dense_float(value):
                return value
            leaf = value.detach().to(self.values.nominal(value)).requires_grad_(value.requires_grad)
            leaves.extend([leaf] * leaf.requires_grad)
            return leaf

        # Hooks of its own keep this out of a checkpoint's count of saved tensors.
        with self._run.interceptor.paused(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            args, kwargs = mapped(narrowed, (args, kwargs))
            result = function(*args, **kwargs)
            slopes = torch.autograd.grad(result.sum(), leaves, allow_unused=True) if result.requires_grad else ()
        found = floats_in([result.detach().where(out.detach().isfinite(), 0), slopes])
        return next((~each.isfinite() for each in found if not all_finite(each)), None)
