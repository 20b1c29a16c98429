"""The rule Registered: call a target's replacement where the target's gradient is not finite."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from gradguard._torch import collectives_refused
from gradguard.monkeypatch import patched
from gradguard.records.incident import Culprit
from gradguard.repair.context import Pass, RunContext
from gradguard.repair.plan import Plan, Use
from gradguard.repair.rule import Hooks, Rule, SearchState
from gradguard.rules.registered.proof import proven_need, refusal_for
from gradguard.rules.registered.registry import Registry, Target
from gradguard.tensors import floats_in

_REPLACE = Use("registered", intercepts=False, changes_values=True)
"""The site's `op` is the target's import path."""


class Registered(Rule):
    """Swaps a whole function for its registered replacement. Each entry of the registry has a fidelity of its own."""

    name = "registered"
    fidelity = "exact"
    uses = (_REPLACE,)
    keeps_gradient = False

    def propose(self, search: SearchState) -> Plan:
        culprits = [culprit for report in search.reports for culprit in report.unmended]
        targets = _registry_of(search.context).around(culprits)
        return Plan.of(_REPLACE, (target.site for target in targets))

    def apply(self, run: Pass) -> Hooks | None:
        return _StandIns(run) if run.plan[_REPLACE] else None

    def explain(self) -> str:
        return "a registered replacement has a finite gradient there, and reproduces the finite outputs"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        replacement = next(culprit.replacement for culprit in culprits if culprit.rule == self.name)
        return f"call `{replacement}` in place of the function that it stood in for"

    def cured(self, culprits: Sequence[Culprit], used: Plan, context: RunContext) -> list[Culprit]:
        return [
            replace(culprit, rule=self.name, replacement=target.replacement_name)
            for target in _targets_in(used, context)
            for culprit in culprits
            if target.holds(culprit)
        ]


def _registry_of(context: RunContext) -> Registry:
    if Registry not in context.memory:
        context.memory[Registry] = Registry(context.policy, context.model)
    return context.memory[Registry]


def _targets_in(plan: Plan, context: RunContext) -> list[Target]:
    return [target for site in plan[_REPLACE] if (target := _registry_of(context).target(site.op))]


class _StandIns(Hooks):
    """Wraps the plan's targets for one pass.

    Each call is tried on copies first, so a call that the target handles well stays the target's, bit for bit.
    """

    @contextmanager
    def around(self) -> Iterator[None]:
        with ExitStack() as stack:
            for target in _targets_in(self.run.plan, self.run.context):
                wrapper = self._wrapper(target)
                for owner, name in target.holders:
                    attribute = staticmethod(wrapper) if name == "apply" else wrapper
                    stack.enter_context(patched(owner, name, attribute))
            yield

    def _wrapper(self, target: Target) -> Callable[..., Any]:
        """What the user's code calls in the target's place."""
        original = target.original
        interceptor = self.run.interceptor
        context = self.run.context

        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not interceptor.is_listening():
                return original(*args, **kwargs)
            try:
                with interceptor.paused(), collectives_refused(), context.grids.muted():
                    accepted = target.fidelity in context.permissions.here(target.site)
                    trial = proven_need(target, context.model, args, kwargs) if accepted else None
            except Exception as error:
                self.run.report.refusals.append(refusal_for(target, error))
                trial = None
            if trial is None:
                return original(*args, **kwargs)
            result = target.replacement(*args, **kwargs)
            with interceptor.paused():
                self._adopt(target, result, *trial)
            return result

        return call

    def _adopt(self, target: Target, result: Any, expected: Any, bad: Tensor) -> None:
        """Give the replacement's outputs the target's finite values, and report the swap."""
        for new, old in zip(floats_in(result), floats_in(expected), strict=True):
            kept = torch.where(old.isfinite(), old, new.detach())
            if not new.equal(kept):
                new.data = kept  # forward values stay as they were, to the last bit
        if not self.run.interceptor.recomputing:
            self.run.report.note(_REPLACE, target.site, target.fidelity, bad)
            self.run.report.rules[target.site].add(Registered.name)
