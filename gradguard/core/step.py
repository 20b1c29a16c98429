"""One optimizer step, in any loop. Its course reads from top to bottom: run, take, check, end."""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradguard.checks.measurements import Measurements
from gradguard.checks.scan import are_finite
from gradguard.core import exceptions
from gradguard.core.boundary import StepSkipped, survived
from gradguard.core.first_passes import MendedPasses
from gradguard.core.guard import Guard
from gradguard.core.incidents import unchecked_skip
from gradguard.core.loop import Loop
from gradguard.core.measure import look_closer, measure, measure_again
from gradguard.core.step_result import StepResult
from gradguard.core.update import Update
from gradguard.ops import all_finite
from gradguard.records import reasons
from gradguard.records.errors import is_the_guards_own
from gradguard.records.progress import ChartPoint
from gradguard.records.reasons import Reason
from gradguard.repair.pass_report import PassReport, is_mended_and_tested
from gradguard.repair.plan import Plan
from gradguard.repair.replays import BadStep
from gradguard.repair.result import RepairResult
from gradguard.repair.search import RepairSearch
from gradguard.repair.verify import Bound
from gradguard.state.gradients import GradientStamp, stamp_of
from gradguard.state.python.snapshot import PythonState
from gradguard.state.snapshots import Snapshot
from gradguard.state.step_record import Loss, Runner, StepRecord
from gradguard.state.weights import parameters_of


class Step:
    """A loop makes it before the step's first batch, has it `run` each batch, and then has it `take` the update."""

    can_be_replayed = True

    def __init__(
        self,
        guard: Guard,
        loop: Loop,
        optimizer: Optimizer,
        parameters: list[Tensor] | None = None,
        start: Snapshot | None = None,
    ) -> None:
        """Save buffers, metrics and logged values, but not the weights.

        Args:
            parameters: Those whose gradients count, if they are more than the optimizer's.
            start: What a skip should go back to, for a loop that cannot make its step before the first batch.
        """
        began = guard.counters.step_began = perf_counter()
        self.guard = guard
        self.loop = loop
        self.optimizer = optimizer
        self.number = loop.number
        self.parameters = parameters_of(optimizer) if parameters is None else parameters
        self.record = self._first_record = StepRecord(loop.state, start, True)
        self.start = self.record.start
        self._update = Update(optimizer, guard)

        self.passes: MendedPasses | None = None
        """None while they run with no swap at hand."""
        self.stamps: tuple[GradientStamp, ...] = ()
        self.raised: RepairResult | None = None
        """The NaN that has made a pass raise."""
        self._why_no_replay: Reason | None = None
        self._is_refused = False

        self.times_checked = 0
        self.result: StepResult | None = None
        """A routine step has none."""
        self.was_undone = False
        """Once it has ended: whether it was skipped, rolled back or halted."""
        self.withdrew_state = False
        """Whether undoing it has changed plain attributes or variables."""
        guard.context.grids.alarm = False
        guard.history.counts.guard_seconds += perf_counter() - began

    def branch(self, optimizer: Optimizer, parameters: list[Tensor] | None, start: Snapshot | None) -> Step:
        """One of several steps within the same batches. It shares their record and the running pass."""
        step = copy.copy(self)
        step.optimizer = optimizer
        step.number = self.loop.number
        step.parameters = parameters_of(optimizer) if parameters is None else parameters
        step.start = start or self.start
        step._update = Update(optimizer, self.guard)
        return step

    # Run: each batch as it would run unguarded, but for the swaps that earlier repairs have installed.

    def run(self, runner: Runner, batch: Any, more_follow: bool = False) -> Any:
        """Run one batch's forward and backward pass. If a NaN makes it raise, it gives a NaN loss.

        `batch` is whatever the loop needs for `Loop.rerun`.
        """
        try:
            loss = self.first_pass(runner, batch)
        except Exception as error:
            if not self.absorbs(error):
                raise
            loss = torch.tensor(torch.nan)
            self.loop.give_nan(batch, loss)
        self.close_pass(loss, more_follow)
        if more_follow or self.stamps:
            self.stamps += (stamp_of(self.parameters),)
        return loss

    def first_pass(self, runner: Runner, batch: Any) -> Any:
        """The heart of `run`, for a loop whose optimizers step inside the pass. It then calls `close_pass`."""
        began = perf_counter()
        guard = self.guard
        if self.times_checked:  # the optimizer is calling its closure again
            self.record = StepRecord(self.loop.state)
            self.passes = None
        else:
            self._update.note_closure_call()
            if self.stamps and self.stamps[-1] != stamp_of(self.parameters):
                self._why_no_replay = reasons.EDITS_GRADIENTS
        self.record.open(batch, self.loop.roots, self.parameters, self._update.may_act_around_its_closure)
        if self._update.ran_hooks_first:
            self.record.note_earlier_hooks()
        if self.record.was_rebuilt:
            self._why_no_replay = reasons.REBUILT
        guard.history.counts.guard_seconds += perf_counter() - began

        swaps = guard.history.plan.within_passes
        if not swaps.entries or guard.idle_timer.is_idle or guard.history.mends_in_replays:
            return runner()
        self.passes = self.passes or MendedPasses(swaps, guard.context, guard.idle_timer)
        return self.passes.run(runner, self.parameters, self.loop.bystanders(batch))

    def close_pass(self, loss: Any, more_follow: bool) -> None:
        self.record.close(loss, more_follow)
        # On an accelerator the test is a wait, which only hooks that might edit the model are worth.
        is_worth_a_test = more_follow and (self.guard.is_on_the_host or self.loop.runs_hooks_between_batches)
        if is_worth_a_test and not are_finite(self.record.losses[-1:]):
            self.record.note_bad_loss()

    def note_loss(self, loss: Loss) -> None:
        """Give the running pass its loss so far, since an optimizer is about to step inside it."""
        self.record.losses[-1] = loss

    def absorbs(self, error: Exception) -> bool:
        """Whether a pass raised because of a NaN, so that its step can be checked as usual. If not, raise it on."""
        result = None if is_the_guards_own(error) else exceptions.absorbed(self, error)
        self.raised = self.raised or result
        return result is not None

    def refuse(self, reason: Reason) -> None:
        """Have `check` skip the step on all ranks, because its gradients may be wrong though they are finite."""
        self._why_no_replay = reason
        self._is_refused = True

    # Take: the optimizer's update, inside which the step is checked.

    def take(self, update: Callable[..., Any], *args: Any) -> Any:
        """Run the optimizer's step, which must `check` before it uses the gradients, and `end`. Returns its result."""
        returned = self._update.run(self.loop, self.parameters, update, args)
        self.end()
        return returned

    def check(self) -> bool:
        """Decide what becomes of the step. Raises `StepSkipped` if it must not be taken.

        Returns whether a replay has taken the first pass's place.
        """
        if self.passes is not None and self.passes.is_listening:
            with self.passes.paused():
                return self.check()
        began = perf_counter()
        guard = self.guard
        self.times_checked += 1
        self._update.before_check(self.parameters, self.times_checked == 1)
        try:
            reports = self._end_passes()
            measured = measure(guard, self)
            if not guard.is_on_the_host:  # there the scan's time is mostly a wait for the backward pass
                began = perf_counter()
            if not (reports or self._is_refused or self.raised) and guard.is_routine(self, measured):
                return False

            measured.is_unproven = self._is_refused
            look_closer(guard, self, measured, reports, self._swaps_to_vote_on())
            was_repaired = self._examine_or_skip(measured)
            if self.result and self.result.is_undone:
                raise StepSkipped
            return was_repaired
        finally:
            self._update.after_check()
            guard.history.counts.guard_seconds += perf_counter() - began

    def _end_passes(self) -> Sequence[PassReport]:
        """What the swaps did in them."""
        reports = self.passes.take_reports() if self.passes else ()
        if reports and is_mended_and_tested(reports):
            self.refuse(reasons.TESTS_GRADIENTS)
        self.record.end_passes()
        return reports

    def _examine_or_skip(self, measured: Measurements) -> bool:
        """An error of the guard's own costs a bad step, and never a healthy one."""
        with survived():
            return self._examine(measured)
        if measured.symptoms or self.raised:
            self.result = StepResult(unchecked_skip(self.number, measured.symptoms))
        return False

    def _examine(self, measured: Measurements) -> bool:
        """The course of a step that is not routine, on all ranks alike. Returns whether it was repaired."""
        guard = self.guard
        result = self.result = self.result or StepResult()
        result.add(measured)
        has_good_weights = measured.is_audit and not measured.damage
        if has_good_weights and guard.rollbacks.is_empty:
            guard.rollbacks.take_snapshot(self)  # even a bad first step started from good weights

        was_bad = bool(measured.non_finite or self.raised)
        was_repaired = self._try_to_repair(measured, result)
        if was_repaired and self.is_first_check:
            measure_again(guard, self, measured)  # a repaired step can still spike
        self._review(measured, result)
        self._chart(measured, result)

        if has_good_weights and (was_repaired or not was_bad) and not result.is_undone:
            guard.rollbacks.take_snapshot(self)
        return was_repaired

    def _try_to_repair(self, measured: Measurements, result: StepResult) -> bool:
        """Search for a repair of whatever is not finite, and decide on the step by what comes of that."""
        repairer = self.guard.repairer
        problem = repairer.examine(self, measured)
        if problem is None:
            return False
        result.add_search(problem.result)
        was_repaired = problem.result.repair is not None
        if was_repaired or not result.is_withheld:  # a mere overflow is the scaler's business
            incident = self.guard.incident_for(self.number, problem)
            result.incident = repairer.keep(self, problem, incident) or result.incident
        return was_repaired

    def _review(self, measured: Measurements, result: StepResult) -> None:
        """Give each check its say on a step that is still to be taken."""
        for check in self.guard.checks:
            if result.is_undone:
                return
            if problem := check.review(self, measured):
                if result.incident and result.incident.action == "repaired":
                    self.guard.counters.record(result.incident, self.loop.chart_step)  # its swap stays
                problem.result.rank = problem.result.rank or measured.first_rank_with(problem.symptoms)
                result.incident = self.guard.incident_for(self.number, problem)
                check.note_decision(result.incident)

    def _chart(self, measured: Measurements, result: StepResult) -> None:
        """Keep the loss and the gradient norm: for the charts, and as a bound for later repairs."""
        guard = self.guard
        if result.incident and self.is_first_check and not measured.has_totals:
            measure_again(guard, self, measured)
        if not measured.has_totals:
            return
        if guard.is_charted(self.optimizer) and (result.incident or guard.counters.wants_chart_point):
            result.point = ChartPoint(self.number, measured.loss, measured.gradient_norm)
        if math.isfinite(measured.gradient_norm) and not (result.is_undone or result.is_withheld):
            self.recent_norms.append(measured.gradient_norm)

    # End: once the optimizer has stepped, or has been kept from it.

    def end(self) -> None:
        """Undo the step if it was not taken, and count and report it. May raise `TrainingHalted`."""
        guard = self.guard
        result = self.result
        if not self.times_checked:  # the optimizer never called the closure
            return
        swaps = guard.history.plan.within_passes
        if swaps.entries:
            guard.idle_timer.count(swaps, result is not None and not swaps.sites.isdisjoint(result.mends.sites))
        if result is None:
            guard.settle_routine(self)
            return

        began = perf_counter()
        self.was_undone = result.is_undone
        if self.was_undone:
            self._undo()
        guard.history.counts.guard_seconds += perf_counter() - began
        with survived():
            last = guard.settle(self, result)
            self.was_undone |= last is not None and last.action in ("rolled_back", "halted")
            guard.stop_if_halted(last)

    def abandon(self) -> NoReturn:
        """Skip the step with no vote and no record, in place of `check`."""
        self.was_undone = True
        self._undo()
        raise StepSkipped

    def _undo(self) -> None:
        withhold = partial(self.loop.withhold, self.optimizer, self.parameters)
        parts: list[Callable[[], None]] = [withhold, self.start.restore, *self._update.undo]
        if not self.loop.goes_on_after_a_skip:
            parts.append(self.withdraw_state)
        for part in parts:
            with survived():
                part()
        for parameter in self.parameters:
            parameter.grad = None

    def withdraw_state(self) -> None:
        """Take back what the passes wrote to plain attributes and variables."""
        for record in dict.fromkeys([self.record, self._first_record]):
            with survived():
                record.python.close()
                self.withdrew_state |= record.python.withdraw()

    def release_batches(self) -> None:
        """Let go of the batches at once, where they and the step refer to each other."""
        self.record.microbatches.clear()

    # What loops, checks and the search may ask of it.

    @property
    def is_first_check(self) -> bool:
        return self.times_checked == 1

    @property
    def is_mended(self) -> bool:
        return self.result is not None and bool(self.result.mends.sites)

    @property
    def is_repaired_only_in_replays(self) -> bool:
        """Whether its repair is one that the installed swaps would not make again."""
        return self.result is not None and self.result.repair != self.result.repair.within_passes.lasting

    @property
    def is_withheld(self) -> bool:
        return self.result is not None and self.result.is_withheld

    @property
    def lr_factor(self) -> float:
        return self._update.lr_factor

    @property
    def attributes(self) -> PythonState:
        """Modules' plain attributes, as the step found them."""
        return self.start.attributes or self._first_record.python.start

    @property
    def recent_norms(self) -> deque[float]:
        """Of the gradients of this optimizer's latest steps."""
        return self.guard.history.recent_norms[self.loop.optimizers().index(self.optimizer)]

    def damage(self) -> tuple[str, ...]:
        return self.guard.bad_weights.damage(self.loop.optimizers())

    def why_no_replay(self) -> Reason | None:
        if self.record.error:
            return reasons.NOT_RECORDED.format(error=self.record.error)
        if self.record.edited_weights:
            return reasons.EDITS_WEIGHTS
        return self._why_no_replay or self.loop.why_no_replay()

    def for_replays(self) -> BadStep:
        guard = self.guard
        find_symptoms = partial(guard.non_finite.symptoms, parameters=self.parameters, start=self.start)
        plan = guard.history.plan
        return BadStep(
            guard.context, self.loop, self.record, self.parameters, plan, guard.history.is_compiled, find_symptoms
        )

    def new_search(self, wants_own_gradients: bool) -> RepairSearch:
        return RepairSearch(self.for_replays(), self._find_bound, wants_own_gradients)

    def _find_bound(self) -> Bound:
        return Bound.of(self.recent_norms, partial(self.guard.context.norm_of, parameters_of(self.optimizer)))

    def _swaps_to_vote_on(self) -> Plan:
        return self.guard.history.plan.within_passes

    def looks_bad(self) -> bool:
        """Whether its batches so far have given a non-finite loss or spoiled a buffer. It waits for the device."""
        if not all_finite(self.record.losses):
            return True
        return bool(self.guard.non_finite.spoiled_buffers(self.record.start, step_is_healthy=True))

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Hide buffers that a batch has spoiled, from a hook, a validation or a checkpoint before the step."""
        spoiled = self.guard.non_finite.spoiled_buffers(self.record.start, all_finite(self.record.losses))
        present = Snapshot(buffer.again() for buffer in spoiled)
        Snapshot(spoiled).restore()
        try:
            yield
        finally:
            present.restore()
