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
from gradguard.rules.samples.arranging import Arrangement, Orders, Seen, Staging
from gradguard.rules.samples.marks import Row
from gradguard.rules.samples.suspects import Lineup
from gradguard.rules.samples.verdict import Refused, Verdict

CLEARLY = 3.0
"""Times what rounding can do."""
_SINGLE = 2.0**-23
_LOSS_SHARE = 1e-5
_GRADIENT_SHARE = 1e-3  # a sum in another order can tip a ReLU, which moves only the gradient


class Trials:
    """Each method is a collective, and gives all ranks the same answer."""

    def __init__(self, search: SearchState, lineup: Lineup) -> None:
        self.search = search
        self.lineup = lineup

    def orders_without(self, rows: Collection[Row]) -> Orders:
        counts = self.lineup.counts
        return {key: tuple(row for row in range(count) if (*key, row) not in rows) for key, count in counts.items()}

    def arranged(self, arrangement: Arrangement) -> Trial:
        return self.under(Staging(self.lineup.anchor, arrangement).plan)

    def under(self, plan: Plan) -> Trial:
        """Ranks that exchange rows, as for negatives from all of them, fall out of step when their sizes differ."""
        try:
            with Lockstep(self.search.gather) if self.search.context.has_peers else nullcontext():
                trial = self.search.try_out(plan)
        except OutOfStep:
            raise Refused(Verdict.EXCHANGED) from None
        if self.search.context.is_sharded and any(each.raised for each in seen_in(trial)):
            self.require_sound(trial)  # a pass that raised half way leaves the shards unfit for a repair
        return trial

    def fails(self, trial: Trial) -> bool:
        """Whether it has the step's own fault. What is left once the loss is finite may be for another rule."""
        if {LOSS, EXCEPTION}.isdisjoint(self.search.symptoms):
            return bool(trial.symptoms)
        return LOSS in trial.symptoms

    def require_sound(self, trial: Trial) -> None:
        if self.fails(trial):
            raise Refused(Verdict.UNCLEAR, [refusal for each in trial.reports for refusal in each.refusals])

    def distance(self, reference: Trial, other: Trial) -> float:
        """How far apart they are, where 1 is what rounding can do."""
        if self.fails(other):
            return math.inf
        return max(self.search.gather(_distance(reference, other)))


def seen_in(trial: Trial) -> list[Seen]:
    return [each.notes[Seen] for each in trial.reports if Seen in each.notes]


def _distance(first: Trial, second: Trial) -> float:
    """A loss can be near zero by cancellation, and a gradient can be only rounding, so each has a floor."""
    epsilon = max(_SINGLE, *(each.epsilon for each in first.reports))
    losses = [_gap_and_size(*pair) for pair in zip(first.losses, second.losses, strict=True)]
    distances = [gap / (max(_LOSS_SHARE, 2 * epsilon) * max(size, 1.0)) for gap, size in losses]
    gradients = [_gap_and_size(*pair) for pair in zip(first.sketches, second.sketches, strict=True)]
    floor = epsilon**0.75 * max((size for _, size in gradients), default=0.0)
    allowances = ((gap, max(_GRADIENT_SHARE, 4 * epsilon) * size + floor) for gap, size in gradients if gap)
    distances += [gap / allowance if allowance else math.inf for gap, allowance in allowances]
    return max(distances, default=0.0)


def _gap_and_size(first: Tensor | None, second: Tensor | None) -> tuple[float, float]:
    """Over the elements that are finite."""
    if first is None or second is None or first.shape != second.shape:
        return (0.0 if first is second else math.inf), 0.0
    if not first.numel():
        return 0.0, 0.0
    gap, size = (float(each.abs().nan_to_num(0, 0).max()) for each in (first - second, first))
    return gap, size
