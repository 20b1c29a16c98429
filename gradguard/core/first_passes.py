"""First passes that have the installed swaps at hand, and when they do."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from gradguard.repair.context import RunContext
from gradguard.repair.instrumented_pass import InstrumentedPass, Method
from gradguard.repair.lazy_pass import LazyPass
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.state.step_record import Runner

PATIENCE = 64
"""After this many steps that needed no swap, the swaps go idle."""
_MOST_PATIENCE = 256
COST_OF_HEARING_ALL = 8
"""Swaps that must hear every call cost up to this many times more, and so go idle this many times sooner."""


class IdleTimer:
    """Decides when first passes stop watching the swapped sites.

    Watching costs a little on each step, and a replay a lot once, so rare faults get the replay.
    """

    def __init__(self) -> None:
        self._quiet_steps = 0
        self._patience = PATIENCE
        self._spent = 0
        self.needs_whole_passes = False
        """Whether this model's sites have shown that a `LazyPass` would miss their faults."""

    @property
    def is_idle(self) -> bool:
        return self._spent >= self._patience

    @property
    def expects_a_fault(self) -> bool:
        """Whether the last step needed a swap."""
        return not self._quiet_steps

    def count(self, swaps: Plan, needed_swaps: bool) -> None:
        """Count a finished step. A fault that returns after the swaps went idle has them wait longer next time."""
        if needed_swaps and self.is_idle:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._quiet_steps = 0 if needed_swaps else self._quiet_steps + 1
        self._spent = self._quiet_steps * (COST_OF_HEARING_ALL if swaps.heard_ops is None else 1)


class MendedPasses:
    """Runs one step's first passes with the swaps at hand, and keeps the reports of those that did something."""

    def __init__(self, plan: Plan, context: RunContext, timer: IdleTimer) -> None:
        self.plan = plan
        self._context = context
        self._timer = timer
        self._running: InstrumentedPass | LazyPass | None = None
        self._finished: list[PassReport] = []

    def run(self, runner: Runner, parameters: list[Tensor], bystanders: Iterable[Method]) -> Any:
        """Run one batch: lazily where no fault is expected and that is enough, or else fully instrumented."""
        timer = self._timer
        follows_a_mend = any(report.entries for report in self._finished)
        expects_a_fault = follows_a_mend or timer.expects_a_fault
        can_be_lazy = self.plan.can_start_late and not (timer.needs_whole_passes or self._context.is_sharded)
        kind = LazyPass if can_be_lazy and not expects_a_fault else InstrumentedPass
        running = self._running = kind(self.plan, self._context, parameters)
        if follows_a_mend and isinstance(running, InstrumentedPass):
            running.listen_for_tests()  # of the gradients that an earlier batch's mend has left
        try:
            return running.run(runner, bystanders)
        finally:
            self._running = None
            timer.needs_whole_passes |= running.needs_the_whole_pass
            if running.report is not None and running.report.matters:
                self._finished.append(running.report)

    @property
    def is_listening(self) -> bool:
        return self._running is not None and self._running.interceptor.is_listening()

    def paused(self) -> AbstractContextManager[object]:
        """Stop hearing torch calls, since under manual optimization the guard works in the middle of a pass."""
        return self._running.interceptor.paused() if self._running else nullcontext()

    def take_reports(self) -> list[PassReport]:
        """What the swaps have done since the last call."""
        finished = self._finished
        self._finished = []
        so_far = self._running and self._running.report
        return [*finished, so_far.take()] if so_far else finished
