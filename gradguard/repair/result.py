"""What came of examining a bad step."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from gradguard.records.incident import Culprit, Hop
from gradguard.records.reasons import Reason
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan


@dataclass
class RepairResult:
    """The culprits, and the repair or the reason for having none. The same on every rank, but for the last part."""

    reason: Reason | None = None
    culprits: tuple[Culprit, ...] = ()
    path: tuple[Hop, ...] = ()
    rank: int = 0
    """The first on which the culprits were found."""
    replays: int = 0
    advice: str = ""
    """What to do, where the examination knows better than the table of causes."""

    repair: Plan | None = None
    """If set, the gradients now hold the repaired step, which needed these swaps."""
    reports: list[PassReport] = field(default_factory=list)
    """Of the repaired passes."""
    is_over_budget: bool = False
    """The repair would lose more data than the policy allows."""
    overflows: bool = False
    """The gradients, repaired or not, overflow only at the loss scale. The scaler will withhold the step."""
    is_lost: bool = False
    """The first pass's gradients could not be put back, so the step must not be taken."""
    is_transient: bool = False
    """The fault did not come back on a replay."""
    gave_up: bool = False
    """The step found a non-finite value itself. What it does about that is its own business."""

    # What the replays have shown of the user's code, which holds for later steps too.
    is_compiled: bool = False
    tests_gradients: bool = False

    # This rank's alone.
    seconds: float = 0.0
    first_gradients: list[Tensor | None] = field(default_factory=list)
    """After a repair: those of the first pass."""
    own_gradients: list[Tensor | None] | None = None
    """If they were asked for: the repaired ones, before the ranks' average and without a loss scale."""
