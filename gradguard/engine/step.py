"""One optimizer step's state and its course, in any loop: begin, run, look, rescue, decide, end."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

import torch
from torch.optim import LBFGS, Optimizer

from gradguard.engine.boundary import StepSkipped, survived, warn_unprotected
from gradguard.engine.feed import Outcome
from gradguard.engine.giving_up import Stamp, lacks_a_gradient, stamp_of
from gradguard.engine.guard import Guard
from gradguard.engine.judgement import Judgement
from gradguard.engine.look import Look, Readout
from gradguard.engine.loop import Loop
from gradguard.engine.passes import MendedPasses
from gradguard.engine.rescue import Result
from gradguard.engine.treatment import Treatment
from gradguard.incident import GRADIENTS, LOSS, Incident, is_the_guards_own, warn_of
from gradguard.ops import all_finite
from gradguard.repair.findings import Findings, is_mended_and_tested
from gradguard.repair.plan import NOTHING
from gradguard.replays.reasons import Reason
from gradguard.state.gradients import gradients_of
from gradguard.state.optimizer_settings import EarlySettings
from gradguard.state.python.snapshot import PythonState
from gradguard.state.rates import LR_FACTOR, LoweredRates
from gradguard.state.snapshots import Snapshot
from gradguard.state.weights import SavedWeights, may_act_around_its_closure, parameters_of
from gradguard.state.window import Runner, Window

_BACKWARD_IN_THE_OPTIMIZER = "its optimizer calls `backward` itself, after the closure, where the gradients are checked"


class GuardedStep:
    """Make it before the step's first batch. `start` is for a loop that cannot: what a skip should go back to."""

    __slots__ = (
        *("guard", "loop", "optimizer", "number", "parameters", "window", "start", "checks", "was_undone"),
        *("passes", "outcome", "raised", "counted", "_weights", "_lowered", "_stamps"),
        *("obstacle", "_is_refused", "withdrew_state", "_first_window", "_is_in_an_own_optimizer"),
        *("_was_checked_too_early", "_early_settings"),
    )

    def __init__(self, guard: Guard, loop: Loop, optimizer: Optimizer, start: Snapshot | None = None) -> None:
        began = guard.feed.step_began = perf_counter()
        self.guard, self.loop, self.optimizer, self.number = guard, loop, optimizer, loop.number
        self.parameters = parameters_of(optimizer)
        self.window = self._first_window = Window(loop.state, start, True)
        self.start, self.checks = self.window.start, 0
        self.was_undone = False
        """Once it has ended: whether it was skipped, rolled back or halted."""
        self.withdrew_state = False
        """Whether undoing it has changed plain attributes or variables."""
        self.obstacle: str | None = None
        """Why it cannot be replayed, if its own course has shown that."""
        self._is_refused = self._was_checked_too_early = False
        self._is_in_an_own_optimizer = False
        self.passes: MendedPasses | None = None
        self.outcome: Outcome | None = None  # a routine step has none
        self.raised: Result | None = None
        self.counted: Sequence[Findings] = ()  # of the passes that count, on all ranks, if they lost samples
        self._weights: SavedWeights | None = None
        self._early_settings: EarlySettings | None = None
        self._lowered: LoweredRates | None = None
        self._stamps: tuple[Stamp, ...] = ()
        guard.scene.grids.alarm = False
        guard.history.counts.guard_seconds += perf_counter() - began

    @property
    def attributes(self) -> PythonState:
        """Modules' plain attributes, as the step found them."""
        return self.start.attributes or self._first_window.python.start

    def branch(self, optimizer: Optimizer, start: Snapshot | None = None) -> GuardedStep:
        """For a loop whose batches hold several steps: one of them. It shares the window and the running pass."""
        step = copy.copy(self)
        step.optimizer, step.parameters, step.number = optimizer, parameters_of(optimizer), self.loop.number
        step.start = start or self.start
        return step

    def run(self, runner: Runner, record: Any, more_follow: bool = False) -> Any:
        """One batch's forward and backward pass. If a NaN makes it raise, it gives a NaN loss."""
        try:
            result = self.first_pass(runner, record)
        except Exception as error:
            if not self.absorbs(error):
                raise
            result = torch.tensor(torch.nan)
            self.loop.give_nan(record, result)
        self.window.close(result, more_follow)
        if more_follow or self._stamps:
            self._stamps += (stamp_of(self.parameters),)
        return result

    def first_pass(self, runner: Runner, record: Any) -> Any:
        """The caller closes the batch in the window."""
        began, guard, plan = perf_counter(), self.guard, self.guard.history.plan.within_passes
        if self.checks:  # the optimizer is calling its closure again
            self.window, self.passes = Window(self.loop.state), None
        elif self._stamps and self._stamps[-1] != stamp_of(self.parameters):
            self.obstacle = Reason.EDITS_GRADIENTS
        if self._early_settings and not self.checks:
            self._early_settings.note_changes()
        self.window.open(record, self.loop.roots, self.parameters, self._is_in_an_own_optimizer)
        if self.window.was_rebuilt:
            self.obstacle = Reason.REBUILT
        guard.history.counts.guard_seconds += perf_counter() - began
        if not plan.entries or guard.alertness.is_idle or guard.history.mends_in_replays:
            return runner()
        self.passes = self.passes or MendedPasses(plan, guard.scene, guard.alertness)
        return self.passes.run(runner, self.parameters, self.loop.bystanders(record))

    def absorbs(self, error: Exception) -> bool:
        """Whether a pass that raised did so because of a NaN, and its step will be skipped. If not, raise it on."""
        return not is_the_guards_own(error) and self._treatment().absorbs(error)

    def refuse(self, reason: str) -> None:
        """Have `check` skip the step on all ranks, because its gradients may be wrong though they are finite."""
        self.obstacle = reason
        self._is_refused = True

    def abandon(self) -> NoReturn:
        """In place of `check`: skip the step with no vote and no record."""
        self.was_undone = True
        self._undo()
        raise StepSkipped

    def _treatment(self) -> Treatment:
        return Treatment(self)

    def take(self, update: Callable[..., Any], *args: Any) -> Any:
        """Run the optimizer's step, which must `check` before it uses the gradients, and `end`. Returns its result."""
        state = self.window.state
        is_own = self.loop.hands_over_closure and may_act_around_its_closure(self.optimizer)
        self._is_in_an_own_optimizer = is_own
        self._early_settings = EarlySettings(self.optimizer) if is_own else None
        # LBFGS has moved the weights by its second closure call, so only a copy can undo its step. So may any other.
        is_untried = is_own and state.is_new
        state.is_new = False
        if self.guard.closures_repeat or is_untried or isinstance(self.optimizer, LBFGS):
            self._weights = SavedWeights(self.optimizer)
            self._lower_rates()  # it reads them before it calls the closure
        try:
            result = update(*args)
        except StepSkipped:
            result = None
        finally:
            if self._lowered:
                self._lowered.restore()
        if is_untried and self._was_checked_too_early and gradients_of(self.parameters):
            warn_unprotected(_BACKWARD_IN_THE_OPTIMIZER)
        self.end()
        return result

    def check(self) -> bool:
        """Returns whether the step now stands as a replay left it. Raises `StepSkipped` if it must not be taken."""
        if self.passes is not None and self.passes.is_listening:
            with self.passes.paused():
                return self.check()
        began, guard, is_first = perf_counter(), self.guard, not self.checks
        self.checks += 1
        if self._is_in_an_own_optimizer and is_first:
            self._was_checked_too_early = not gradients_of(self.parameters)
        factor = self.optimizer.param_groups[0].get(LR_FACTOR, guard.history.lr_factor)
        if self._lowered:  # snapshots and reproducers hold the scheduler's own rates
            self._lowered.restore()
        guard.closures_repeat |= not is_first
        guard.charted = guard.charted or self.optimizer
        try:
            measure = is_first and (guard.spikes is not None or guard.feed.wants_sample)
            audit = is_first and self.number >= guard.decider.next_look and guard.decider.wants_audit(self.number)
            findings = self.passes.take_findings() if self.passes else ()
            if findings and is_mended_and_tested(findings):
                self.refuse(Reason.TESTS_GRADIENTS)
            self.window.end_passes()
            look = self._scan(measure, audit, factor)
            if self._is_refused:
                look = replace(look or Look(), is_unproven=True)
            if not guard.times_the_scan:
                began = perf_counter()
            if look or findings or self.raised or guard.overflowing or guard.frozen.suspects or guard.scene.has_peers:
                return self._judge(look or Look(), findings, measure, audit)
            return False
        finally:
            if factor != 1:
                self._lower_rates()
            guard.history.counts.guard_seconds += perf_counter() - began

    def _judge(self, look: Look, findings: Sequence[Findings], measure: bool, audit: bool) -> bool:
        look.add(findings)
        self._vote(look, audit)
        replayed = None
        with survived():
            replayed = Judgement(self, self._treatment()).decide(look, measure, audit)
        if replayed is None and (look.symptoms or self.raised):
            self.outcome = Outcome(Incident(self.number, "skipped", symptoms=look.symptoms, reason=Reason.UNCHECKED))
        if self.outcome and self.outcome.is_undone:
            raise StepSkipped
        return bool(replayed)

    def measured_again(self) -> Look:
        """The loss and the gradient norm as they now stand, on all ranks."""
        look = self._scan(True, False, self.guard.decider.lr_factor_of(self.optimizer)) or Look()
        look.vote(self.guard.ranks, NOTHING, self.guard.scene.is_sharded)
        return look

    def _lower_rates(self) -> None:
        if self._lowered:  # a loop may check before it takes the update
            self._lowered.restore()
        if (factor := self.guard.decider.lr_factor_of(self.optimizer)) != 1:
            self._lowered = LoweredRates(self.optimizer, factor)

    def _scan(self, measure: bool, audit: bool, lr_factor: float) -> Look | None:
        """One wait for the device. None if there is nothing to tell."""
        guard, losses, parameters, loop = self.guard, self.window.losses, self.parameters, self.loop
        is_routine, scaler = not (measure or audit), None if loop.is_unscaled else loop.scaler
        readout = None if is_routine and guard.times_the_scan and scaler is None else Readout(losses, scaler)
        scanned = [*losses, *readout.riders] if readout else losses
        if audit:
            is_clean, norms = guard.scanner.measure(scanned, parameters, self.start, loop.optimizers())
        else:
            is_clean, norms = guard.scanner.glance(scanned, parameters, self.start)
        if readout:
            readout.alight(norms)
        norms, lacks = norms[: len(parameters)], False
        if self.checks == 1:  # later calls are a line search's trials
            guard.trend.note(self.number, self.optimizer, lr_factor, readout or losses, norms)
            if (len(losses) > 1 or not any(norms)) and not guard.scene.has_peers:
                lacks = lacks_a_gradient(losses, parameters, norms, self._stamps)
        if is_routine and is_clean and not lacks:
            return None
        loss = norm = math.nan
        if readout and norms and not is_routine:
            loss, norm = readout.loss, math.hypot(*norms) / (readout.scale or math.nan)
        return Look(saw_huge_values=not is_clean, loss=loss, gradient_norm=norm, lacks_a_gradient=lacks)

    def _vote(self, look: Look, audit: bool) -> None:
        guard, scaler = self.guard, self.loop.scaler
        try:
            if look.saw_huge_values:
                look.symptoms = guard.scanner.symptoms(self.window.losses, self.parameters, self.start, not look.sites)
            if guard.ranks.are_apart and look.symptoms and GRADIENTS not in look.symptoms:
                # The others may have this gradient too, and will step by it.
                Snapshot(guard.scanner.spoiled_buffers(self.start, LOSS not in look.symptoms)).restore()
                look.symptoms = tuple(each for each in look.symptoms if each == LOSS)
            look.symptoms = look.symptoms or (GRADIENTS,) * look.is_unproven
            look.is_scaled = bool(look.symptoms) and scaler is not None and scaler.get_scale() > 1
            if audit and look.saw_huge_values:
                look.symptoms += guard.scanner.damage(self.loop.optimizers())
        except Exception as error:
            warn_of(repr(error))
            look.symptoms, look.is_unchecked = look.symptoms or (GRADIENTS,), True
        look.vote(guard.ranks, guard.history.plan.within_passes, guard.scene.is_sharded)

    def end(self) -> None:
        """Undo the step if it was not taken, and count and report it. May raise `TrainingHalted`."""
        guard, outcome = self.guard, self.outcome
        if not self.checks:  # the optimizer never called the closure
            return
        if (swaps := guard.history.plan.within_passes).entries:
            guard.alertness.count(swaps, outcome is not None and not swaps.sites.isdisjoint(outcome.sites))
        if outcome is None:
            if guard.scanner.spares.saved:
                guard.scanner.spares.count(id(self.optimizer), was_skipped=False)
            guard.decider.budget.count(False)
            guard.feed.enter_clean(self.number)
            return
        began, self.was_undone = perf_counter(), outcome.is_undone
        if self.was_undone:
            self._undo()
        guard.history.counts.guard_seconds += perf_counter() - began
        with survived():
            Judgement(self, self._treatment()).settle(outcome)

    def looks_bad(self) -> bool:
        """Whether its batches so far have given a non-finite loss or spoiled a buffer. It waits for the device."""
        return not all_finite(self.window.losses) or bool(self.guard.scanner.spoiled_buffers(self.window.start, True))

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Hide buffers that a batch has spoiled, from a hook, a validation or a checkpoint before the step."""
        spoiled = self.guard.scanner.spoiled_buffers(self.window.start, all_finite(self.window.losses))
        present = Snapshot(each.again() for each in spoiled)
        Snapshot(spoiled).restore()
        try:
            yield
        finally:
            present.restore()

    def withdraw_state(self) -> None:
        """Take back what the passes wrote to plain attributes and variables."""
        for window in dict.fromkeys([self.window, self._first_window]):
            with survived():
                window.python.close()
                self.withdrew_state |= window.python.withdraw()

    def _undo(self) -> None:
        parts: list[Callable[[], None]] = [partial(self.loop.withhold, self.optimizer, self.parameters)]
        parts += [saved.restore for saved in (self.start, self._weights, self._early_settings) if saved]
        if not self.loop.goes_on_after_a_skip:
            parts.append(self.withdraw_state)
        for part in parts:
            with survived():
                part()
        for parameter in self.parameters:
            parameter.grad = None
