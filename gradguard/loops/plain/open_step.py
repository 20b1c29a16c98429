"""The course of a step whose passes the user's own loop has already run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.optim import Optimizer

from gradguard.checks.check import Problem
from gradguard.checks.measurements import Measurements
from gradguard.core.guard import Guard
from gradguard.core.loop import Loop
from gradguard.core.step import Step
from gradguard.core.step_result import StepResult
from gradguard.diagnosis.culprits import merged
from gradguard.loops.plain.heard_passes import HeardPasses
from gradguard.loops.plain.inquest import Inquest
from gradguard.loops.plain.waiting import Wait
from gradguard.records import reasons
from gradguard.records.incident import GRADIENTS, LOSS, UNKNOWN_SITE, Incident
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.result import RepairResult
from gradguard.repair.search import RepairSearch
from gradguard.state.between_steps import zero_gradients
from gradguard.state.snapshots import Snapshot
from gradguard.state.weights import parameters_of

_UNTIL_IT_RETURNS = "nothing yet: the line is named when the fault returns"
_STATISTICS = ("running_mean", "running_var")
_BEFORE_THE_MODEL = (
    "if your loop drops bad batches, test them before the model runs; a forward pass updates its buffers"
)


class OpenStep(Step):
    """Make it when the optimizer is about to step. `start` holds the buffers from before the passes."""

    can_be_replayed = False

    def __init__(
        self,
        guard: Guard,
        loop: Loop,
        optimizers: Sequence[Optimizer],
        start: Snapshot,
        wait: Wait,
        passes: HeardPasses,
    ) -> None:
        began, alarm = guard.counters.step_began, guard.context.grids.alarm
        parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        super().__init__(guard, loop, optimizers[0], parameters, start)
        guard.counters.step_began, guard.context.grids.alarm = began, alarm
        self.wait, self.was_traced, self.passes, self.heard = wait, wait.is_on, passes, passes
        self.record.losses = passes.losses

    def _swaps_to_vote_on(self) -> Plan:
        return (self.guard.history.plan | self.wait.candidates).within_passes

    def new_search(self, wants_own_gradients: bool) -> RepairSearch:
        inquest = Inquest(self.for_replays(), self._find_bound)
        inquest.wait, inquest.passes = self.wait, self.heard.reports
        inquest.exposure = self.heard.exposure
        inquest.may_overflow = self.loop.scaler is not None and self.heard.may_overflow(self.loop.scaler)
        inquest.is_eager = self.heard.are_eager
        return inquest

    def _try_to_repair(self, measured: Measurements, result: StepResult) -> bool:
        self.guard.repairer.forget()  # that spares replays, of which there are none to spare, and would waste a trace
        if incident := self._repair_of_buffers(measured):
            Snapshot(self.guard.non_finite.spoiled_buffers(self.start, step_is_healthy=True)).restore()
            result.incident = incident
            return False
        super()._try_to_repair(measured, result)
        if result.incident and result.incident.place == UNKNOWN_SITE and self.wait.is_on and not self.was_traced:
            result.incident = replace(result.incident, advice=_UNTIL_IT_RETURNS)
        return False

    def _repair_of_buffers(self, measured: Measurements) -> Incident | None:
        """A batch that the loop has dropped may have spoiled batch norm, and a skip would cost a healthy one."""
        symptoms = measured.non_finite
        is_as_written = not (measured.mends.sites or measured.is_unproven or measured.is_unchecked)
        spoiled = [each for each in symptoms if each != LOSS]
        if not (is_as_written and spoiled and all(each.endswith(_STATISTICS) for each in spoiled)):
            return None
        if not self.wait.allows_a_repair_of_buffers(self.number):
            return None

        def action_for(symptoms: tuple[str, ...]) -> str:
            return self.guard.incident_for(self.number, Problem(symptoms, RepairResult())).action

        if (LOSS in symptoms and action_for((LOSS,)) != "observed") or action_for(symptoms) != "skipped":
            return None
        repair = RepairResult(reasons.ONLY_BUFFERS, advice=_BEFORE_THE_MODEL, repair=NOTHING)
        return self.guard.incident_for(self.number, Problem(symptoms, repair))

    def end(self) -> None:
        result = self.result
        if self.wait.candidates and result and result.mends.sites and not (result.is_undone or result.is_withheld):
            self._install_candidates(result)
        self.wait.count_step(self.was_traced)
        self.guard.context.grids.alarm = False
        super().end()

    def _install_candidates(self, result: StepResult) -> None:
        """Those that have just mended the step, each with its proof."""
        guard, wait, context = self.guard, self.wait, self.guard.context
        passes: list[PassReport] = [each for own in context.ranks.gather(self.heard.reports) for each in own]
        used = Plan(frozenset().union(*(each.entries for each in passes)))
        if not used - guard.history.plan:
            return
        rules = context.rules.used_in(used)
        cured = [culprit for rule in rules for culprit in rule.cured(wait.culprits, used, context)]
        culprits = merged([cured, *(each.mended for each in passes)])
        if not culprits:  # the wait is over, so the pass was not traced
            name = rules[-1].name
            culprits = tuple(each if each.phase == "input" else replace(each, rule=name) for each in wait.culprits)
            passes.append(PassReport(rules={site: {name} for site in used.swapped}))
        rank = context.ranks.gather(any(each.entries for each in self.heard.reports)).index(True)
        repair = RepairResult(context.rules.explain(culprits), culprits, rank=rank, repair=used, reports=passes)
        incident = guard.incident_for(self.number, Problem((GRADIENTS,), repair))
        if guard.history.install(used, passes, incident):
            result.incident = result.incident or incident
        wait.after_mending(guard.history.plan, self.was_traced)

    def _undo(self) -> None:
        gradients = [parameter.grad for parameter in self.parameters]
        super()._undo()
        zero_gradients(self.parameters, gradients)
