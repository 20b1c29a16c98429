"""What becomes of a step that is not routine, given what all ranks have seen of it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from gradguard.engine.feed import Outcome
from gradguard.engine.look import Look
from gradguard.engine.rescue import Result
from gradguard.engine.treatment import Treatment
from gradguard.incident import DAMAGE, EXCEPTION, GRADIENTS, SPIKE, warn_of
from gradguard.progress import Sample
from gradguard.state.host_copy import HostCopy

if TYPE_CHECKING:
    from gradguard.engine.step import GuardedStep


class Judgement:
    """It keeps no state of its own: what it decides is the step's `outcome`."""

    def __init__(self, step: GuardedStep, treatment: Treatment) -> None:
        self._step, self._treatment, self._guard, self._loop = step, treatment, step.guard, step.loop

    def decide(self, look: Look, measured: bool, audited: bool) -> bool:
        """Before the optimizer steps. Returns whether a replay has replaced the first pass."""
        guard, outcome = self._guard, self._step.outcome or Outcome()
        self._step.outcome, is_first = outcome, self._step.checks == 1
        outcome.add(look)
        symptoms = (EXCEPTION,) if self._step.raised else tuple(each for each in look.symptoms if each not in DAMAGE)
        damage = tuple(each for each in look.symptoms if each in DAMAGE)
        if audited and not damage and guard.decider.rollback.is_empty:
            self._take_snapshot()  # even a bad first step started from good weights
        if not (symptoms == (GRADIENTS,) and look.is_scaled):
            guard.overflowing.discard(self._step.optimizer)
        replayed = bool(symptoms) and self._treatment.treat(replace(look, symptoms=symptoms), outcome)
        if look.lacks_a_gradient and not symptoms:
            outcome.incident = self._treatment.why_no_gradient()
        if is_first and (replayed or (outcome.incident and not measured)):
            look, measured = self._step.measured_again(), True
        if is_first and outcome.incident and outcome.incident.dropped_samples and not outcome.is_withheld:
            size = (
                max(each.batch_size for each in self._step.counted)
                * len(self._step.window.microbatches)
                * guard.ranks.size
            )
            outcome.incident = guard.sample_budget.charged(outcome.incident, size)
        if damage and not outcome.is_undone:
            outcome.incident = guard.decider.incident_for(self._step.number, damage) or outcome.incident
        if measured and guard.spikes is not None and not (outcome.is_undone or outcome.is_withheld):
            self._judge_spike(guard.spikes[self._step.optimizer].judge(look.loss, look.gradient_norm), outcome)
        if measured and self._step.optimizer is guard.charted and (outcome.incident or guard.feed.wants_sample):
            outcome.sample = Sample(self._step.number, look.loss, look.gradient_norm)
        if outcome.is_undone:
            return replayed
        if measured and math.isfinite(look.gradient_norm) and not outcome.is_withheld:
            guard.history.recent_norms[self._loop.optimizers().index(self._step.optimizer)].append(look.gradient_norm)
        if audited and not damage and (replayed or not symptoms):
            self._take_snapshot()
        if is_first and guard.frozen.suspects:
            guard.frozen.warn(guard.scene.model, mended=bool(outcome.sites))
        return replayed

    def _judge_spike(self, reason: str | None, outcome: Outcome) -> None:
        if reason:
            if outcome.incident is not None and outcome.incident.action == "repaired":
                self._guard.feed.record(outcome.incident)  # its swap stays
            outcome.incident = self._treatment.unrepaired(Result(reason), (SPIKE,))

    def _take_snapshot(self) -> None:
        """Before the optimizer steps, so that the weights are ones that have just given finite gradients."""
        guard, loop = self._guard, self._loop
        if not guard.decider.wants_snapshot(self._step.number):
            return
        rollback, others = guard.decider.rollback, [*loop.companions(), *filter(None, [loop.scaler])]
        if not rollback.is_empty and guard.explainer.suspects_growth(guard.ranks, loop.optimizers()):
            return rollback.put_off(self._step.number)  # or it might push out the last one from before the onset
        rollback.make_room(self._step.number)

        def add() -> None:
            with self._step.start.unedited():
                copy = HostCopy(guard.scene.model, self._step.start, self._step.attributes, loop.optimizers(), others)
            rollback.add(self._step.number, copy)

        if error := guard.ranks.attempt(add):
            rollback.discard(self._step.number)  # all ranks must have the same ones
            warn_of(f"no snapshot was taken {error}")

    def settle(self, outcome: Outcome) -> None:
        """Once the step is taken or undone: carry out its incident, and count and report it."""
        guard, loop, sequel = self._guard, self._loop, None
        if self._step.was_undone or outcome.is_withheld:
            guard.trend.not_taken.append(self._step.number)
        if outcome.incident:
            outcome.incident = guard.explainer.explained(outcome.incident, guard.ranks, loop.optimizers(), loop.batches)
        self._count_against_spares(outcome)
        if not outcome.is_withheld:
            outcome.incident, sequel = guard.decider.settle(outcome.incident, loop.optimizers())
        if outcome.saw_huge_values and not self._step.was_undone:
            sequel = guard.audit(self._step.number, loop.optimizers(), loop.batches)
            outcome.incident, sequel = (outcome.incident, sequel) if outcome.incident else (sequel, None)
        last = sequel or outcome.incident
        self._step.was_undone |= last is not None and last.action in ("rolled_back", "halted")
        counted_as = "rolled_back" if sequel and sequel.action == "rolled_back" else None
        guard.feed.enter(self._step.number, outcome, self._loop, counted_as)
        guard.stop_if_halted(guard.feed.record(sequel) if sequel else outcome.incident)

    def _count_against_spares(self, outcome: Outcome) -> None:
        guard, incident = self._guard, outcome.incident
        if not guard.scanner.spares.saved:
            return
        was_skipped = incident is not None and incident.action == "skipped"
        restored = guard.scanner.spares.count(id(self._step.optimizer), was_skipped)
        if incident and restored and guard.ranks.size == 1:  # ranks must keep the same incidents
            names = ", ".join(f"`{each.name_in(guard.scene.model)}`" for each in restored)
            reason = f"{incident.reason}; an earlier step left a non-finite value in {names}, which is now taken back"
            outcome.incident = replace(incident, reason=reason)
