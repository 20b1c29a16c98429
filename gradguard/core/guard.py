"""What lasts for a whole run. One step's state and course are in `step.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import ref

from torch.optim import Optimizer

from gradguard import _torch
from gradguard.checks import CHECKS
from gradguard.checks.bad_weights import BadWeights
from gradguard.checks.check import Check, Problem
from gradguard.checks.measurements import Measurements
from gradguard.checks.non_finite import NonFinite
from gradguard.core.counters import Counters
from gradguard.core.decide import decide
from gradguard.core.divergence import DivergenceAnalysis
from gradguard.core.first_passes import IdleTimer
from gradguard.core.incidents import make_incident
from gradguard.core.loop import Loop
from gradguard.core.recent_steps import RecentSteps
from gradguard.core.recovery import Recovery
from gradguard.core.repairer import Repairer
from gradguard.core.rollbacks import Rollbacks
from gradguard.core.step_result import StepResult
from gradguard.records.errors import TrainingHalted
from gradguard.records.incident import Incident
from gradguard.repair import device_asserts
from gradguard.repair.backoff import ReplayBackoff
from gradguard.repair.context import RunContext
from gradguard.state.replaying import trains_by_itself

if TYPE_CHECKING:
    from gradguard.core.step import Step

_Check = TypeVar("_Check", bound=Check)


class Guard:
    """The parts that steps share. `loops.start` makes it, on all ranks together, once the model is on its device."""

    def __init__(self, context: RunContext, counters: Counters) -> None:
        trains_by_itself()
        model = context.model
        self.context = context
        self.counters = counters
        self.history = history = counters.history
        self.reporter = counters.reporter
        history.is_compiled = any(context.ranks.gather(history.is_compiled or _torch.has_compiled_parts(model)))

        # What notices a problem.
        self.checks = [kind(context) for kind in CHECKS]
        self.non_finite = self._check_of(NonFinite)
        self.bad_weights = self._check_of(BadWeights)
        self.needs_totals = any(check.needs_totals for check in self.checks)
        self._are_due = [check.is_due for check in self.checks if check.is_ever_due]

        # What examines it.
        self.repairer = Repairer(context, history, self.reporter)
        self.idle_timer = IdleTimer()
        self.backoff = ReplayBackoff()
        self.recent_steps = RecentSteps()
        self.divergence = DivergenceAnalysis(model, self.bad_weights, self.recent_steps)

        # What carries out the decision.
        self.rollbacks = Rollbacks(context, history, self.recent_steps)
        self.recovery = Recovery(context.policy, history, self.rollbacks)

        self.closures_repeat = False
        """Whether an optimizer has been seen to call its closure more than once."""
        self.is_on_the_host = all(parameter.is_cpu for parameter in model.parameters())
        self._uses_cuda = any(parameter.is_cuda for parameter in model.parameters())
        self._charted: Callable[[], Optimizer | None] = lambda: None

    def _check_of(self, kind: type[_Check]) -> _Check:
        return next(check for check in self.checks if isinstance(check, kind))

    def preinstalled(self) -> AbstractContextManager[None]:
        """Watch the ops whose failure would end the process: one is the CPU's, the other CUDA's."""
        grids = self.context.grids.installed() if self.context.policy.repair.preinstall else nullcontext()
        return _both(grids, device_asserts.installed()) if self._uses_cuda else grids

    def is_routine(self, step: Step, measured: Measurements) -> bool:
        """Whether a step needs nothing but its scan. With other ranks none does, since they must vote."""
        if measured.saw_huge_values or measured.has_totals or measured.is_audit:
            return False
        if self.context.has_peers or self.repairer.overflowing:
            return False
        for is_due in self._are_due:  # noqa: SIM110, as `any` costs a healthy step more than all of the calls
            if is_due(step, measured):
                return False
        return True

    def is_charted(self, optimizer: Optimizer) -> bool:
        """Whether the curves are of this optimizer's steps: the first to ask, for as long as it lives."""
        if self._charted() is None:
            self._charted = ref(optimizer)
        return self._charted() is optimizer

    def incident_for(self, number: int, problem: Problem) -> Incident:
        """Decide on a problem. Nothing is carried out until `settle`."""
        action = decide(self.context.policy, self.recovery.budgets, problem)
        return make_incident(number, problem, action, self.context.rules)

    def settle_routine(self, step: Step) -> None:
        if self.non_finite.spares.saved:
            self.non_finite.count_step(step.optimizer, None)
        self.recovery.skips.count(was_skipped=False)
        self.counters.count_routine(step.number, step.loop.chart_step)

    def settle(self, step: Step, result: StepResult) -> Incident | None:
        """Carry out, count and report a step that has been taken or undone. Returns its last incident."""
        loop = step.loop
        incident = result.incident
        sequel = None
        if step.was_undone or result.is_withheld:
            self.recent_steps.not_taken.append(step.number)
        if incident:
            incident = self.divergence.explained(incident, self.context.ranks, loop.optimizers(), loop.batches)
        incident = self.non_finite.count_step(step.optimizer, incident)
        if not result.is_withheld:
            incident, sequel = self.recovery.settle(incident, loop.optimizers())
        if result.saw_huge_values and not step.was_undone:  # which the update may have squared
            sequel = self._audit(step.number, loop.optimizers(), loop.batches)
        if incident is None:
            incident, sequel = sequel, None

        result.incident = incident
        self.counters.count(step.number, result, loop, was_rolled_back=bool(sequel and sequel.action == "rolled_back"))
        return self.counters.record(sequel, loop.chart_step) if sequel else incident

    def conclude(self, loop: Loop) -> None:
        """Audit at the end of a run, since no step will reveal what the last ones did. May raise `TrainingHalted`."""
        if incident := self._audit(loop.number, loop.optimizers(), list):
            self.stop_if_halted(self.counters.record(incident, loop.chart_step))

    def stop_if_halted(self, incident: Incident | None) -> None:
        if incident and incident.action == "halted":
            raise TrainingHalted(self.reporter.halt_message(incident), incident)

    def _audit(self, number: int, optimizers: list[Optimizer], batches: Callable[[], list[Any]]) -> Incident | None:
        """Look for damage that steps have left, and act on it. The caller reports what this returns."""
        problem = self.bad_weights.problem_with(self.bad_weights.damage(optimizers))
        if problem is None:
            return None
        incident = self.incident_for(number, problem)
        self.bad_weights.note_decision(incident)
        incident = self.divergence.explained(incident, self.context.ranks, optimizers, batches)
        return self.recovery.carried_out(incident, optimizers)


@contextmanager
def _both(first: AbstractContextManager[None], second: AbstractContextManager[None]) -> Iterator[None]:
    with first, second:
        yield
