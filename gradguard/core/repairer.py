"""Have a bad step searched for a repair, unless the run knows the answer already, and keep what comes of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from gradguard.checks.check import Problem
from gradguard.checks.measurements import Measurements
from gradguard.core.history import History
from gradguard.core.output import Reporter
from gradguard.records import reasons
from gradguard.records.incident import EXCEPTION, GRADIENTS, LOSS, WEIGHTS, Incident
from gradguard.repair.backoff import non_finite_inputs
from gradguard.repair.context import RunContext
from gradguard.repair.plan import NOTHING
from gradguard.repair.result import RepairResult

if TYPE_CHECKING:
    from gradguard.core.step import Step

_SEARCH_AGAIN_EVERY = 10  # two causes can look alike


class Repairer:
    """Each method is a collective."""

    def __init__(self, context: RunContext, history: History, reporter: Reporter) -> None:
        self._context = context
        self._history = history
        self._reporter = reporter
        self.overflowing: set[Optimizer] = set()
        """Those whose loss scale is on its way down, which needs no more replays to show."""
        self._observed: dict[Hashable, Problem] = {}
        """Non-finite losses that were taken as they were, by what tells them apart without a replay."""
        self._times_seen = Counter[Hashable]()
        self._signature: Hashable = None
        """Of the loss that was last searched."""

    def examine(self, step: Step, measured: Measurements) -> Problem | None:
        """What is not finite in this step, with its repair or the reason for having none. None if all is finite."""
        symptoms = (EXCEPTION,) if step.raised else measured.non_finite
        if not (symptoms == (GRADIENTS,) and measured.is_scaled):
            self.overflowing.discard(step.optimizer)
        if not symptoms:
            return None
        if known := self._known_answer(step, symptoms, measured):
            return known

        result = self._search(step, symptoms, measured)
        if result.repair is not None:
            return Problem(symptoms, self._charged(step, result))
        if result.overflows:  # and nothing else, or a fault that returns would pass for one until the scale is 1
            self.overflowing.add(step.optimizer)
            return Problem(symptoms, result)
        return self._with_damage(step, symptoms, result)

    def keep(self, step: Step, problem: Problem, incident: Incident) -> Incident | None:
        """Install a repair, and save a reproducer. Returns the incident, unless it only repeats an earlier repair."""
        result = problem.result
        if result.repair is None:
            if incident.action == "observed" and self._signature is not None:
                self._observed[self._signature] = problem
            return self._with_reproducer(step, incident, None)

        is_new = self._history.install(result.repair, result.reports, incident)
        if is_new:
            for check in step.guard.checks:
                check.note_new_repair(step, incident, result)
        leaves_no_swap = not result.repair or self._context.rules.batch_rules_in(result.repair)
        if not (is_new or leaves_no_swap):
            return None
        gradients = result.own_gradients or [parameter.grad for parameter in step.parameters]
        return self._with_reproducer(step, incident, gradients)

    def forget(self) -> None:
        """Have the next bad step searched, whatever earlier ones have shown."""
        self.overflowing.clear()
        self._observed.clear()

    def _known_answer(self, step: Step, symptoms: tuple[str, ...], measured: Measurements) -> Problem | None:
        """The answer of an earlier search, where that holds for this step too."""
        self._signature = None
        if step.optimizer in self.overflowing and not measured.is_unproven:  # a scaler would take finite gradients
            return Problem(symptoms, RepairResult(overflows=True))
        if symptoms != (LOSS,):
            return None
        self._signature = signature = tuple(self._context.ranks.gather(_signature_of(step)))
        self._times_seen[signature] += 1
        return self._observed.get(signature) if self._times_seen[signature] % _SEARCH_AGAIN_EVERY else None

    def _search(self, step: Step, symptoms: tuple[str, ...], measured: Measurements) -> RepairResult:
        history = self._history
        search = step.new_search(wants_own_gradients=self._saves_reproducers())
        why_no_replay = reasons.UNCHECKED if measured.is_unchecked else step.why_no_replay()
        began = perf_counter()
        if step.raised:
            result = search.run_after_exception(step.raised, symptoms, measured.is_scaled, why_no_replay)
        else:
            at_hand = step.passes.plan if step.passes else NOTHING
            lacked_swaps = at_hand != history.plan.within_passes or self._context.blocks.were_opened
            result = search.run(symptoms, measured.is_scaled, why_no_replay, lacked_swaps)

        result.seconds = perf_counter() - began
        if measured.is_unproven and result.repair is None:
            result.overflows = False  # a scaler would take gradients that are finite, and may be wrong
        history.is_compiled |= result.is_compiled
        history.tests_gradients |= result.tests_gradients or result.reason == reasons.TESTS_GRADIENTS
        return result

    def _charged(self, step: Step, result: RepairResult) -> RepairResult:
        """Count a repair against the budgets of the rules that changed its batch."""
        if result.repair is None or result.overflows or not step.is_first_check:
            return result
        batches = len(step.record.microbatches) * self._context.ranks.size
        for rule in self._context.rules.batch_rules_in(result.repair):
            if refusal := rule.charge(self._context, step.number, result.reports, batches):
                return replace(result, reason=refusal, is_over_budget=True)
        return result

    def _with_damage(self, step: Step, symptoms: tuple[str, ...], result: RepairResult) -> Problem:
        """Look whether a step that has no repair only read weights which an earlier one spoiled."""
        with step.start.unedited() if symptoms != (LOSS,) else nullcontext():
            damage = step.damage()
        if WEIGHTS in damage:
            result = replace(result, reason=reasons.EARLIER_WEIGHTS)
        if not result.culprits and step.result and step.result.incident:  # an earlier call of the closure named them
            result = replace(result, culprits=step.result.incident.culprits)
        return Problem(damage + symptoms, result)

    def _saves_reproducers(self) -> bool:
        return self._history.reproducers < self._context.policy.reproducers.keep and not self._context.is_sharded

    def _with_reproducer(self, step: Step, incident: Incident, gradients: list[Tensor | None] | None) -> Incident:
        """Save one for each site's first incident, on the rank that has its batch."""
        if not incident.culprits or self._history.has_seen(incident.place) or not self._saves_reproducers():
            return incident
        ranks = self._context.ranks
        path = ranks.first(
            self._reporter.reproducer(incident, step, gradients) if ranks.rank == incident.rank else None
        )
        self._history.reproducers += path is not None
        return replace(incident, reproducer=path)


def _signature_of(step: Step) -> Hashable:
    """Whether the loss is NaN or infinite, and which inputs are not finite."""
    try:
        is_nan = any(bool(loss.isnan().any()) for loss in step.record.losses if loss is not None)
    except RuntimeError:  # such as no memory; the other ranks still wait for an answer
        return None
    return is_nan, non_finite_inputs(step.loop.batches())
