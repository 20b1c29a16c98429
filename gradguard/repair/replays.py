"""Replay one step on all ranks together, and pool what each of them saw."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from gradguard.ranks import pooled
from gradguard.records.incident import Fidelity, worst_of
from gradguard.repair.comparison import sketch_of
from gradguard.repair.context import RunContext
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.replayer import Replayable, Replayer
from gradguard.state.first_pass import FirstPassState
from gradguard.state.step_record import Loss, StepRecord


@dataclass(frozen=True)
class BadStep:
    """All that replays need of the step in question."""

    context: RunContext
    loop: Replayable
    record: StepRecord
    parameters: list[Tensor]
    plan: Plan
    """All that earlier repairs have installed."""
    is_compiled: bool
    find_symptoms: Callable[[list[Loss]], tuple[str, ...]]
    """What is not finite on this rank, after passes that gave these losses."""

    @property
    def swaps(self) -> Plan:
        """The part of the plan that every pass has at hand."""
        return self.plan.within_passes

    def gradients(self) -> list[Tensor | None]:
        """As the latest pass has left them."""
        return [parameter.grad for parameter in self.parameters]


@dataclass
class Replay:
    """What one replay gave. All but `losses` and `sketches` is pooled, and so the same on every rank."""

    losses: list[Loss]
    by_rank: list[list[PassReport]]
    symptoms: tuple[str, ...]
    is_real: bool
    """Whether it ran at the real loss scale and with the ranks' average, so that its gradient could be taken."""
    plan: Plan = NOTHING
    sketches: list[Tensor | None] = field(default_factory=list)
    """Of this rank's gradients."""
    changes_of_rates: tuple[list[str], ...] = ()
    """By rank."""

    @cached_property
    def reports(self) -> list[PassReport]:
        return [report for reports in self.by_rank for report in reports]

    @cached_property
    def used(self) -> Plan:
        """The part of its plan that changed something."""
        return Plan(frozenset().union(*(report.entries for report in self.reports)))

    @property
    def may_be_steered(self) -> bool:
        return any(report.may_be_steered for report in self.reports)

    @property
    def fidelity(self) -> Fidelity:
        return worst_of(report.fidelity for report in self.reports)

    def first_rank_with(self, is_wanted: Callable[[PassReport], object], default: int = 0) -> int:
        return next((rank for rank, reports in enumerate(self.by_rank) if any(map(is_wanted, reports))), default)


class Replays:
    """The replays of one step. Call `begin` before the first, and `go_back` unless the last is to be kept."""

    def __init__(self, step: BadStep) -> None:
        self.step = step
        self.replayer = Replayer(step.record, step.loop, step.context, step.parameters, step.loop.scaler)
        self.is_scaled = False
        """Whether the loss scale is above 1, so that a search must run without it."""
        self.latest = deque[Replay](maxlen=2)
        self.as_written: Replay | None = None
        """The latest replay that had the first pass's values."""
        self.unrepaired: Replay | None = None
        """The same, where not even an installed swap changed a value or a gradient."""
        self._first_pass: FirstPassState | None = None

    @property
    def count(self) -> int:
        return self.replayer.count

    @property
    def first_pass(self) -> FirstPassState:
        assert self._first_pass is not None, "`begin` comes first"
        return self._first_pass

    def begin(self) -> None:
        """Save what the first pass has left, and watch the replays for writes that could not be put back."""
        step = self.step
        self._first_pass = saved = FirstPassState(
            step.record, step.parameters, step.loop.optimizers(), step.loop.scaler
        )
        saved.gradients.spoil()
        self.replayer.stray_writes = saved.stray_writes
        self.replayer.source_writes = saved.source_writes

    def go_back(self) -> None:
        """Leave the step as its first pass left it."""
        if self._first_pass is not None:
            self._first_pass.restore()

    def run(self, plan: Plan, traced: bool = False, real: bool = False) -> Replay:
        """Replay the step under a plan. A collective."""
        step = self.step
        ranks = step.context.ranks
        real = real or not (step.context.has_peers or self.is_scaled)

        ranks.gather(None)  # a rank that has failed says so here, before any collective of the model's
        losses, own_reports = self.replayer.run(plan, traced, real)
        own_rates = self.first_pass.changes_of_rates()
        self.first_pass.restore_rates()
        own = (own_reports, step.find_symptoms(losses), self.replayer.must_run_again, own_rates)
        reports, symptoms, must_run_again, rates = zip(*ranks.gather(own), strict=True)
        if any(must_run_again):
            return self.run(plan, traced, real)

        sketches = [*map(sketch_of, step.gradients())]
        replay = Replay(losses, list(reports), pooled(symptoms), real, plan, sketches, rates)
        self.latest.append(replay)
        if not (plan - step.swaps).changes_values:
            self.as_written = replay
        if not (plan.changes_values or replay.used):
            self.unrepaired = replay
        return replay
