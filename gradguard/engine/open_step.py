"""The course of a step whose passes the user's own loop has already run."""

from __future__ import annotations

from dataclasses import replace

from torch.optim import Optimizer

from gradguard.diagnosis.causes import cause_of
from gradguard.diagnosis.culprits import merged
from gradguard.engine.feed import Outcome
from gradguard.engine.guard import Guard
from gradguard.engine.inquest import Inquest
from gradguard.engine.look import Look
from gradguard.engine.loop import Loop
from gradguard.engine.observed import ObservedLosses
from gradguard.engine.passes import HeardPasses
from gradguard.engine.rescue import Rescue, Result
from gradguard.engine.step import GuardedStep
from gradguard.engine.treatment import Treatment
from gradguard.engine.waiting import Wait
from gradguard.incident import GRADIENTS, LOSS, Incident
from gradguard.patching import patched
from gradguard.repair.findings import Findings
from gradguard.repair.plan import Plan
from gradguard.repair.rules import advice_after, cause_proven_by, rules_in, why_it_is_right
from gradguard.replays.reasons import Reason
from gradguard.state.between_steps import zero_gradients
from gradguard.state.snapshots import Snapshot

_UNTIL_IT_RETURNS = "nothing yet: the line is named when the fault returns"
_STATISTICS = ("running_mean", "running_var")
_BEFORE_THE_MODEL = (
    "if your loop drops bad batches, test them before the model runs; a forward pass updates its buffers"
)


class OpenStep(GuardedStep):
    """Make it when the optimizer is about to step. `start` holds the buffers from before the passes."""

    def __init__(
        self, guard: Guard, loop: Loop, optimizer: Optimizer, start: Snapshot, wait: Wait, passes: HeardPasses
    ) -> None:
        began, alarm = guard.feed.step_began, guard.scene.grids.alarm
        super().__init__(guard, loop, optimizer, start)
        guard.feed.step_began, guard.scene.grids.alarm = began, alarm
        self.wait, self.was_traced, self.passes, self.heard = wait, wait.is_on, passes, passes
        self.window.losses = passes.losses

    def _vote(self, look: Look, audit: bool) -> None:
        history = self.guard.history
        with patched(history, "plan", history.plan | self.wait.candidates):
            super()._vote(look, audit)

    def _treatment(self) -> Treatment:
        return _WithoutReplays(self)

    def end(self) -> None:
        outcome = self.outcome
        if self.wait.candidates and outcome and outcome.sites and not (outcome.is_undone or outcome.is_withheld):
            self._install_candidates(outcome)
        self.wait.count_step(self.was_traced)
        self.guard.scene.grids.alarm = False
        super().end()

    def _install_candidates(self, outcome: Outcome) -> None:
        """Those that have just mended the step, each with its proof."""
        guard, wait = self.guard, self.wait
        passes: list[Findings] = [each for own in guard.ranks.gather(self.heard.findings) for each in own]
        used = Plan(frozenset().union(*(each.entries for each in passes)))
        if not used - guard.history.plan:
            return
        rules = rules_in(used)
        cured = [culprit for rule in rules for culprit in rule.cured(wait.culprits, used, guard.scene)]
        culprits = merged([cured, *(each.mended for each in passes)])
        if not culprits:  # the wait is over, so the pass was not traced
            name = rules[-1].name
            culprits = tuple(each if each.phase == "input" else replace(each, rule=name) for each in wait.culprits)
            passes.append(Findings(rules={site: {name} for site in used.swapped}))
        reason, advice = why_it_is_right(culprits), advice_after(culprits)
        incident = Incident(self.number, "repaired", outcome.fidelity, culprits, (GRADIENTS,), reason, advice=advice)
        incident = replace(incident, rank=guard.ranks.gather(any(e.entries for e in self.heard.findings)).index(True))
        incident = replace(incident, cause=cause_proven_by(used) or cause_of(incident))
        if guard.history.install(used, passes, incident):
            outcome.incident = outcome.incident or incident
        wait.after_mending(guard.history.plan, self.was_traced)

    def _undo(self) -> None:
        gradients = [parameter.grad for parameter in self.parameters]
        super()._undo()
        zero_gradients(self.parameters, gradients)


class _WithoutReplays(Treatment):
    _step: OpenStep

    def treat(self, look: Look, outcome: Outcome) -> bool:
        # These spare replays, of which there are none to spare, and would waste a trace.
        self._guard.overflowing.clear()
        self._guard.observed = ObservedLosses()
        if incident := self._repair_of_buffers(look):
            Snapshot(self._guard.scanner.spoiled_buffers(self._step.start, step_is_healthy=True)).restore()
            outcome.incident = incident
            return False
        return super().treat(look, outcome)

    def _repair_of_buffers(self, look: Look) -> Incident | None:
        """A batch that the loop has dropped may have spoiled batch norm, and a skip would cost a healthy one."""
        is_as_written = not (look.sites or look.is_unproven or look.is_unchecked)
        spoiled = [each for each in look.symptoms if each != LOSS]
        if not (is_as_written and spoiled and all(each.endswith(_STATISTICS) for each in spoiled)):
            return None
        if not self._guard.decider.allows_a_repair_of_buffers(self._step.number):
            return None
        incident = Incident(self._step.number, "skipped", symptoms=look.symptoms, reason=Reason.ONLY_BUFFERS)
        action_for = self._guard.decider.action_for
        refuses_the_loss = LOSS in look.symptoms and action_for(replace(incident, symptoms=(LOSS,))) != "observed"
        if refuses_the_loss or action_for(incident) != "skipped":
            return None
        return replace(incident, action="repaired", fidelity=look.fidelity, advice=_BEFORE_THE_MODEL)

    def why_no_gradient(self) -> None:
        """Only a replay could tell."""

    def _rescue(self) -> Rescue:
        inquest = Inquest(
            self._guard, self._loop, self._step.window, self._step.optimizer, self._step.parameters, self._step.start
        )
        inquest.wait, inquest.passes = self._step.wait, self._step.heard.findings
        inquest.exposure = self._step.heard.exposure
        inquest.may_overflow = self._loop.scaler is not None and self._step.heard.may_overflow(self._loop.scaler)
        inquest.is_eager = self._step.heard.are_eager
        return inquest

    def unrepaired(self, found: Result, symptoms: tuple[str, ...]) -> Incident:
        incident = super().unrepaired(found, symptoms)
        is_awaited = (
            self._step.wait.is_on and not self._step.was_traced and incident.place == Incident(0, "skipped").place
        )
        return replace(incident, advice=_UNTIL_IT_RETURNS) if is_awaited else incident
