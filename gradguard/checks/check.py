"""What a check is, and what it is shown of a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from gradguard.checks.measurements import Measurements
from gradguard.records.incident import DAMAGE, Incident
from gradguard.repair.context import RunContext
from gradguard.repair.replayer import Replayable
from gradguard.repair.replays import BadStep
from gradguard.repair.result import RepairResult
from gradguard.state.gradients import GradientStamp
from gradguard.state.snapshots import Snapshot
from gradguard.state.step_record import StepRecord


@dataclass(frozen=True)
class Problem:
    """What is wrong with a step, and what came of examining it. The same on every rank."""

    symptoms: tuple[str, ...]
    result: RepairResult

    @property
    def damage(self) -> tuple[str, ...]:
        """The symptoms that earlier steps have left."""
        return tuple(symptom for symptom in self.symptoms if symptom in DAMAGE)

    @property
    def own_symptoms(self) -> tuple[str, ...]:
        """Those of this step itself."""
        return tuple(symptom for symptom in self.symptoms if symptom not in DAMAGE)


class CheckedStep(Protocol):
    """A step whose passes have run, and whose optimizer has not. A check only reads it."""

    number: int
    optimizer: Optimizer
    parameters: list[Tensor]
    record: StepRecord
    start: Snapshot
    """What a skip would go back to."""
    can_be_replayed: bool

    @property
    def stamps(self) -> Sequence[GradientStamp]:
        """Of the gradients after each batch, where the step has several."""

    @property
    def is_first_check(self) -> bool:
        """False when the optimizer has called its closure again, as for a line search."""

    @property
    def is_mended(self) -> bool:
        """Whether a swap has changed its gradient."""

    @property
    def is_withheld(self) -> bool:
        """Whether the loss scaler will keep it from being taken."""

    @property
    def loop(self) -> Replayable: ...

    def damage(self) -> tuple[str, ...]:
        """What earlier steps have left in the weights and the optimizer state, on any rank. A collective."""

    def for_replays(self) -> BadStep: ...


class Check:
    """Notices one symptom. Each guard makes its own, so a check keeps its state on itself.

    A step is routine, and `notice` and `review` are not called, unless its scan has found something or a check is due.
    """

    needs_totals = False
    """Whether every step must measure its loss and gradient norm over all ranks, and then be reviewed."""
    is_ever_due = True
    """False spares each step the call of `is_due`."""

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def is_due(self, step: CheckedStep, measured: Measurements) -> bool:
        """Whether it must see this step, even if the scan is clean. A step that no check must see costs the least."""
        return True

    def notice(self, step: CheckedStep, measured: Measurements) -> tuple[str, ...]:
        """The symptoms on this rank. The vote tells them to all ranks, and `review` then finds them in `measured`."""
        return ()

    def review(self, step: CheckedStep, measured: Measurements) -> Problem | None:
        """What is wrong with a step that is about to be taken, after any repair. All ranks must find the same."""
        return None

    def note_decision(self, incident: Incident) -> None:
        """Hear what became of the problem that `review` has just returned."""

    def note_new_repair(self, step: CheckedStep, incident: Incident, result: RepairResult) -> None:
        """Hear of a repair that no earlier step needed."""
