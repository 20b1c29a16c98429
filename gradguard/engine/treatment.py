"""From a step's symptoms to its incident: have it rescued, and keep the swaps and the reproducer that come of it."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING

from torch import Tensor

from gradguard.diagnosis.causes import cause_of
from gradguard.diagnosis.raised import kind_of, may_be_an_own_check, may_come_from_a_nan
from gradguard.engine.feed import Outcome
from gradguard.engine.look import Look
from gradguard.engine.lost_samples import dropped_in
from gradguard.engine.observed import signature_of
from gradguard.engine.ranks import Ranks
from gradguard.engine.rescue import Rescue, Result
from gradguard.incident import EXCEPTION, GRADIENTS, LOSS, WEIGHTS, Incident, TrainingHalted, warn_of
from gradguard.repair.plan import NOTHING
from gradguard.repair.rules import advice_after, cause_proven_by
from gradguard.replays.reasons import Reason

if TYPE_CHECKING:
    from gradguard.engine.step import GuardedStep


class Treatment:
    """It keeps no state of its own."""

    def __init__(self, step: GuardedStep) -> None:
        self._step, self._guard, self._loop = step, step.guard, step.loop

    def absorbs(self, error: Exception) -> bool:
        """Whether a pass that raised did so because of a NaN, and its step will be skipped. If not, raise it on."""
        guard, found = self._guard, None
        try:
            if may_come_from_a_nan(error) and not (self._step.window.error or self._loop.obstacle()):
                found = self._rescue().explain_exception(error)
            elif may_be_an_own_check(error) and not isinstance(error, TrainingHalted):
                found = guard.suspicion.ask(
                    kind_of(error), self._loop, self._step.window, lambda: self._rescue().explain_exception(error)
                )
            if found is None and self._step.passes and guard.ranks.size == 1 and not self._obstacle():
                found = self._rescue().blame_swaps(error)
        except Exception as failure:
            warn_of(repr(failure))
        if found is None:
            return False
        incident = self.unrepaired(found, (LOSS, EXCEPTION) if found.gave_up else (EXCEPTION,))
        is_ours = (may_come_from_a_nan(error) and not found.gave_up) or found.is_lost
        if is_ours and guard.ranks.size == 1 and incident.action != "observed":
            self._step.raised = self._step.raised or found
            return True
        # Any other ranks are waiting in a collective, where no vote can reach them.
        incident = guard.explainer.explained(incident, Ranks(), self._loop.optimizers(), self._loop.batches)
        incident = replace(incident, action="halted", left_bad_weights=incident.cause == "divergence")
        error.add_note(guard.audience.halt_message(guard.feed.record(incident)))
        return False

    def treat(self, look: Look, outcome: Outcome) -> bool:
        """Returns whether the step was repaired."""
        guard, history, signature = self._guard, self._guard.history, None
        if self._step.optimizer in guard.overflowing and not look.is_unproven:  # a scaler takes finite gradients
            outcome.is_withheld = True
            return False
        if look.symptoms == (LOSS,):
            signature = tuple(guard.ranks.gather(signature_of(self._step.window.losses, self._loop.batches())))
            if known := guard.observed.recall(signature):
                outcome.incident = known
                return False
        rescue, at_hand = self._rescue(), self._step.passes.plan if self._step.passes else NOTHING
        rescue.wants_gradients = self._saves_reproducers()
        obstacle = Reason.UNCHECKED if look.is_unchecked else self._obstacle()
        lacked_swaps = at_hand != history.plan.within_passes or guard.scene.blocks.were_opened
        began = perf_counter()
        if self._step.raised:
            found = rescue.after_exception(self._step.raised, look, obstacle)
        else:
            found = rescue.run(look, obstacle, lacked_swaps)
        history.is_compiled |= found.is_compiled
        history.tests_gradients |= found.tests_gradients or found.reason is Reason.TESTS_GRADIENTS
        outcome.is_withheld = found.overflows and (found.repair is not None or not look.is_unproven)
        if outcome.is_withheld:
            guard.overflowing.add(self._step.optimizer)
        if found.repair is not None:
            outcome.replays, outcome.replay_seconds = found.replays, perf_counter() - began
            self._install(found, rescue, look.symptoms, outcome)
        elif not outcome.is_withheld:
            with self._step.start.unedited() if look.symptoms != (LOSS,) else nullcontext():
                damage = guard.damage(self._loop.optimizers())
            found = replace(found, reason=Reason.EARLIER_WEIGHTS) if WEIGHTS in damage else found
            if outcome.incident and not found.culprits:  # an earlier call of the closure has named them
                found = replace(found, culprits=outcome.incident.culprits)
            incident = self.unrepaired(found, damage + look.symptoms)
            outcome.incident = self._with_reproducer(incident, None)
            if signature and incident.action == "observed":
                guard.observed.remember(signature, incident)
        return found.repair is not None

    def why_no_gradient(self) -> Incident | None:
        try:
            found = self._guard.suspicion.ask(
                None, self._loop, self._step.window, self._rescue().explain_missing_gradient
            )
        except Exception as error:  # and the first pass's gradients may be gone
            warn_of(repr(error))
            return self.unrepaired(Result(Reason.UNCHECKED, is_lost=True), (GRADIENTS,))
        return self.unrepaired(found, (*self._guard.damage(self._loop.optimizers()), LOSS)) if found else None

    def _install(self, found: Result, rescue: Rescue, symptoms: tuple[str, ...], outcome: Outcome) -> None:
        assert found.repair is not None and rescue.bookmark is not None
        outcome.start_over(found.findings)
        incident = replace(self.unrepaired(found, symptoms), action="repaired", fidelity=outcome.fidelity)
        incident = replace(
            incident, advice=advice_after(found.culprits), cause=cause_proven_by(found.repair) or incident.cause
        )
        incident = replace(incident, dropped_samples=dropped_in(found.findings))
        self._step.counted, is_own_incident = found.findings, not found.repair or incident.dropped_samples
        is_news = self._guard.history.install(found.repair, found.findings, incident)
        if is_news or is_own_incident:
            gradients = rescue.own_gradients or [parameter.grad for parameter in self._step.parameters]
            outcome.incident = self._with_reproducer(incident, gradients)
        if is_news:
            self._guard.frozen.suspect(self._step.parameters, rescue.bookmark.gradients.values, incident.place)

    def _obstacle(self) -> str | None:
        if self._step.window.error:
            return f"the step could not be recorded: {self._step.window.error}"
        if self._step.window.edited_weights:
            return Reason.EDITS_WEIGHTS
        return self._step.obstacle or self._loop.obstacle()

    def _rescue(self) -> Rescue:
        return Rescue(
            self._guard, self._loop, self._step.window, self._step.optimizer, self._step.parameters, self._step.start
        )

    def unrepaired(self, found: Result, symptoms: tuple[str, ...]) -> Incident:
        incident = Incident(
            self._step.number,
            "skipped",
            None,
            found.culprits,
            symptoms,
            str(found.reason),
            found.replays,
            found.rank,
            found.path,
        )
        action = self._guard.decider.action_for(incident, can_be_taken=not found.is_lost)
        return replace(incident, action=action, cause="transient" if found.is_transient else cause_of(incident))

    def _saves_reproducers(self) -> bool:
        guard = self._guard
        return guard.history.reproducers < guard.policy.reproducers.keep and not guard.scene.is_sharded

    def _with_reproducer(self, incident: Incident, gradients: list[Tensor | None] | None) -> Incident:
        guard, path = self._guard, None
        if not incident.culprits or guard.history.has_seen(incident.place) or not self._saves_reproducers():
            return incident
        if guard.ranks.rank == incident.rank:
            norms = list(guard.history.recent_norms[self._loop.optimizers().index(self._step.optimizer)])
            path = guard.audience.reproducer(
                incident, self._loop, self._step.window, self._step.parameters, gradients, norms
            )
        path = guard.ranks.first(path)
        guard.history.reproducers += path is not None
        return replace(incident, reproducer=path)
