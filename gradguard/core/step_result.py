"""How a step that was not routine has gone."""

from __future__ import annotations

from dataclasses import dataclass

from gradguard.checks.measurements import NO_MENDS, Measurements, Mends
from gradguard.records.incident import Incident
from gradguard.records.progress import ChartPoint
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.result import RepairResult


@dataclass(slots=True)
class StepResult:
    """Over all calls of its closure. The same on every rank, but for the mends' shares and the seconds."""

    incident: Incident | None = None
    mends: Mends = NO_MENDS
    point: ChartPoint | None = None
    saw_huge_values: bool = False
    is_withheld: bool = False
    """By the loss scaler."""
    repair: Plan = NOTHING
    """What the latest search has found."""
    replays: int = 0
    replay_seconds: float = 0.0
    """Of the replays that led to a repair."""

    @property
    def is_undone(self) -> bool:
        return self.incident is not None and self.incident.action in ("skipped", "rolled_back", "halted")

    def add(self, measured: Measurements) -> None:
        self.mends |= measured.mends
        self.saw_huge_values |= measured.saw_huge_values

    def add_search(self, found: RepairResult) -> None:
        """After a repair, its replay takes the first pass's place."""
        self.is_withheld = found.overflows
        if found.repair is not None:
            self.mends = Mends.in_passes(found.reports)
            self.repair = found.repair
            self.replays = found.replays
            self.replay_seconds = found.seconds
