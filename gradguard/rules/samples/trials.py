"""Run the rule's trials on all ranks, and measure how far two of them are apart."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import nullcontext

from torch import Tensor

from gradguard._torch import Lockstep, OutOfStep
from gradguard.records.incident import EXCEPTION, LOSS
from gradguard.repair.plan import Plan
from gradguard.repair.rule import SearchState, Trial
from gradguard.rules.samples.arranging import Arrangement, Orders, Staging, TrialNotes
from gradguard.rules.samples.marks import Row
from gradguard.rules.samples.suspects import StepRows
from gradguard.rules.samples.verdict import DropRefused, RowVerdict

CLEARLY = 3.0
"""A distance that is beyond doubt. Between 1 and this, a trial shows neither that two steps differ nor agree."""
_SINGLE = 2.0**-23
_LOSS_SHARE = 1e-5
_GRADIENT_SHARE = 1e-3  # a sum in another order can tip a ReLU, which moves only the gradient


class Trials:
    """Runs and compares trials of one step. All ranks make the same calls, and get the same answers."""

    def __init__(self, search: SearchState, step_rows: StepRows) -> None:
        self.search = search
        self.step_rows = step_rows

    def orders_without(self, rows: Collection[Row]) -> Orders:
        """Each batch's other rows, in their own order."""
        return {
            key: tuple(number for number in range(count) if Row(*key, number) not in rows)
            for key, count in self.step_rows.counts.items()
        }

    def arranged(self, arrangement: Arrangement) -> Trial:
        """Replay the step on batches in this arrangement."""
        return self.under(Staging(self.step_rows.anchor, arrangement).plan)

    def under(self, plan: Plan) -> Trial:
        """Replay the step under this plan.

        Ranks that exchange rows, as for negatives from all of them, fall out of step when their sizes differ.
        """
        try:
            with Lockstep(self.search.gather) if self.search.context.has_peers else nullcontext():
                trial = self.search.try_out(plan)
        except OutOfStep:
            raise DropRefused(RowVerdict.EXCHANGED) from None
        if self.search.context.is_sharded and any(note.raised for note in notes_in(trial)):
            self.require_sound(trial)  # a pass that raised half way leaves the shards unfit for a repair
        return trial

    def fails(self, trial: Trial) -> bool:
        """Whether it has the step's own fault. What is left once the loss is finite may be for another rule."""
        if {LOSS, EXCEPTION}.isdisjoint(self.search.symptoms):
            return bool(trial.symptoms)
        return LOSS in trial.symptoms

    def require_sound(self, trial: Trial) -> None:
        """Refuse if the trial fails, with whatever its passes have to say about that."""
        if self.fails(trial):
            details = [refusal for report in trial.reports for refusal in report.refusals]
            raise DropRefused(RowVerdict.UNCLEAR, details)

    def distance(self, reference: Trial, other: Trial) -> float:
        """How far apart they are, where 1 is what rounding can do."""
        if self.fails(other):
            return math.inf
        return max(self.search.gather(_distance(reference, other)))


def notes_in(trial: Trial) -> list[TrialNotes]:
    """The notes of each of its passes, on all ranks."""
    return [report.notes[TrialNotes] for report in trial.reports if TrialNotes in report.notes]


def _distance(first: Trial, second: Trial) -> float:
    """The largest gap between this rank's losses or gradients, as a multiple of what rounding can do to each.

    A loss can be near zero by cancellation, and a gradient can be only rounding, so each has a floor.
    """
    epsilon = max(_SINGLE, *(report.epsilon for report in first.reports))
    losses = [_gap_and_size(*pair) for pair in zip(first.losses, second.losses, strict=True)]
    loss_share = max(_LOSS_SHARE, 2 * epsilon)
    distances = [gap / (loss_share * max(size, 1.0)) for gap, size in losses]

    gradients = [_gap_and_size(*pair) for pair in zip(first.sketches, second.sketches, strict=True)]
    floor = epsilon**0.75 * max((size for _, size in gradients), default=0.0)
    gradient_share = max(_GRADIENT_SHARE, 4 * epsilon)
    for gap, size in gradients:
        if gap:
            allowance = gradient_share * size + floor
            distances.append(gap / allowance if allowance else math.inf)
    return max(distances, default=0.0)


def _gap_and_size(first: Tensor | None, second: Tensor | None) -> tuple[float, float]:
    """Their largest difference, and the first one's largest magnitude, over the elements that are finite."""
    if first is None or second is None or first.shape != second.shape:
        return (0.0 if first is second else math.inf), 0.0
    if not first.numel():
        return 0.0, 0.0
    gap, size = (float(values.abs().nan_to_num(0, 0).max()) for values in (first - second, first))
    return gap, size
