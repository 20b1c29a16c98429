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
    """Watching for a site costs a little on each step, and a replay a lot once: rare faults get the replay."""

    def __init__(self) -> None:
        self._quiet_steps, self._patience = 0, PATIENCE
        self._spent = 0
        self.needs_whole_passes = False
        """Whether this model's sites have shown that a `LazyPass` would miss their faults."""

    @property
    def is_idle(self) -> bool:
        return self._spent >= self._patience

    @property
    def expects_a_fault(self) -> bool:
        return not self._quiet_steps

    def count(self, swaps: Plan, needed_swaps: bool) -> None:
        if needed_swaps and self.is_idle:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._quiet_steps = 0 if needed_swaps else self._quiet_steps + 1
        self._spent = self._quiet_steps * (COST_OF_HEARING_ALL if swaps.heard_ops is None else 1)


class MendedPasses:
    def __init__(self, plan: Plan, context: RunContext, alertness: IdleTimer) -> None:
        self.plan, self._context, self._alertness = plan, context, alertness
        self._running: InstrumentedPass | LazyPass | None = None
        self._finished: list[PassReport] = []

    def run(self, runner: Runner, parameters: list[Tensor], bystanders: Iterable[Method]) -> Any:
        plan, context, alertness = self.plan, self._context, self._alertness
        follows_a_mend = any(each.entries for each in self._finished)
        starts_late = plan.can_start_late and not (
            follows_a_mend or alertness.expects_a_fault or alertness.needs_whole_passes or context.is_sharded
        )
        running = self._running = (LazyPass if starts_late else InstrumentedPass)(plan, context, parameters)
        if follows_a_mend and isinstance(running, InstrumentedPass):
            running.listen_for_tests()
        try:
            return running.run(runner, bystanders)
        finally:
            self._running = None
            alertness.needs_whole_passes |= running.needs_the_whole_pass
            if running.report is not None and running.report.matter:
                self._finished.append(running.report)

    @property
    def is_listening(self) -> bool:
        return self._running is not None and self._running.interceptor.is_listening()

    def paused(self) -> AbstractContextManager[object]:
        """Under manual optimization the guard does its work in the middle of a pass."""
        return self._running.interceptor.paused() if self._running else nullcontext()

    def take_reports(self) -> list[PassReport]:
        """What the swaps have done since the last call."""
        found, self._finished = self._finished, []
        so_far = self._running and self._running.report
        return [*found, so_far.taken()] if so_far else found
