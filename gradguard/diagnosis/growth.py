"""Tell from a record of recent steps whether the run has diverged, and since when."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

from gradguard.records.incident import Growth

_BASELINE = 20  # steps
_RISEN, _HIGH = 1.5, 3.0  # times the baseline
# How far a value must climb after it is first high. Bad data makes it jump, and then stay or fall back.
_LOSS_CLIMB, _GRADIENT_CLIMB = 10.0, 300.0
_LOSS_CLIMB_TO_A_POLE = 100.0
_SWOLLEN, _BLOWN_UP = 10.0, 1000.0  # times the weights' earlier norm
_ENOUGH_SPIKES, _LATEST = 3, 10  # of so many steps
_LAYERS = 8


@dataclass(frozen=True)
class Point:
    """What one step measured, before its update."""

    step: int
    rate: float
    loss: float
    norms: Sequence[float]
    """Of each parameter's gradient, times `scale`."""
    scale: float
    was_taken: bool

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms) / self.scale if self.norms else math.nan


@dataclass(frozen=True)
class _Rise:
    onset: int
    """The step whose update began it."""
    before: int
    """How many values its baseline rests on, at least."""
    ratios: list[float]
    """To the baseline, of the values since."""

    @property
    def climb(self) -> float:
        """From the first high value to the latest. They may bounce, and the highest may be one bad batch's."""
        first = next((each for each in self.ratios if each >= _HIGH), math.inf)
        return sorted([0.0, *self.ratios[-3:]])[-2] / first


def onset_of(points: list[Point], weights_grew: float, at_a_pole: bool) -> int | None:
    """None unless the run has diverged. `weights_grew` is the factor by which their norm has, lately.

    On the way to a pole the gradient grows by itself, so there only the loss counts.
    """
    loss, gradient = _rise(points, lambda each: each.loss), _rise(points, lambda each: each.norm)
    bars = [(loss, _LOSS_CLIMB_TO_A_POLE)] if at_a_pole else [(loss, _LOSS_CLIMB), (gradient, _GRADIENT_CLIMB)]
    for rise, climb in bars:
        if rise and (rise.climb >= climb or (weights_grew >= _SWOLLEN and rise.ratios[-1] >= _HIGH * climb)):
            return min(each.onset for each in (loss, gradient) if each and (each is rise or each.climb >= _HIGH))
    if not at_a_pole and (held := [each.onset for each in (loss, gradient) if each and _is_held_back(points, each)]):
        return min(held)
    if weights_grew >= _BLOWN_UP and not at_a_pole:  # in a single update, which left no time to grow
        return next((each.step for each in reversed(points) if each.was_taken and math.isfinite(each.norm)), None)
    return None


def _is_held_back(points: list[Point], rise: _Rise) -> bool:
    """Skipping spikes stops a divergence early, at weights that are bad for every batch.

    A stretch of bad data looks the same, but nothing leads up to it: neither a rise, nor a jump in the learning rate.
    """
    spikes = sum(not each.was_taken and math.isfinite(each.norm) for each in points[-_LATEST:])
    if rise.ratios[-1] < _HIGH or spikes < _ENOUGH_SPIKES:
        return False
    rates = [each.rate for each in points if each.was_taken][-_BASELINE:]
    has_lead_in = len(rise.ratios) > 2 and rise.ratios[-2] >= _HIGH
    return has_lead_in or (bool(rates) and rates[-1] >= _HIGH * median(rates) > 0)


def may_be_diverging(points: list[Point]) -> bool:
    """A much lower bar, for what is cheap to put off."""
    rise = _rise(points, lambda each: each.loss) or _rise(
        points, lambda each: each.norm if math.isnan(each.loss) else 0
    )
    return (
        rise is not None and rise.before >= _BASELINE // 2 and len(rise.ratios) > 2 and min(rise.ratios[-3:]) >= _HIGH
    )


def _rise(points: list[Point], read: Callable[[Point], float]) -> _Rise | None:
    """The stretch at the record's end in which the values never came back to where they had been."""
    steps, values = _series(points, read)
    if not any(values):
        return None
    if (least := min(values)) <= 0:  # ratios need positive values, and a likelihood's loss has no natural zero
        margin = median(abs(each) for each in values[:_BASELINE]) or min(abs(each) for each in values if each)
        values = [each - least + margin for each in values]
    floors = [*accumulate(reversed(values), min)][::-1]
    for start in range(1, len(values)):
        baseline = median(values[max(start - _BASELINE, 0) : start])
        if floors[start] > baseline and values[-1] > _RISEN * baseline:
            first = next(index for index in range(start, len(values)) if floors[index] > _RISEN * baseline)
            return _Rise(steps[first - 1], first, [each / baseline for each in values[first:]])
    return None


def _series(points: list[Point], read: Callable[[Point], float]) -> tuple[list[int], list[float]]:
    """One finite value for each state of the weights. Of those that skips left it with, the least blames no batch."""
    steps, values, unmoved = [], [], []
    for point in points:
        if math.isfinite(value := read(point)):
            unmoved.append(value)
        if unmoved and (point.was_taken or point is points[-1]):
            steps.append(point.step)
            values.append(min(unmoved))
            unmoved = []
    return steps, values


def growth_of(points: list[Point], onset: int, layers: Sequence[str]) -> Growth:
    """`layers` names the layer of each parameter."""
    calm = min(sum(each.step <= onset for each in points), _BASELINE)
    points = points[sum(each.step <= onset for each in points) - calm :]
    members = defaultdict(list)
    for index, name in enumerate(layers):
        members[name].append(index)
    norms = {
        name: [math.hypot(*(p.norms[i] for i in own if i < len(p.norms))) / p.scale for p in points]
        for name, own in members.items()
    }
    first = sorted((name for name in norms if any(norms[name])), key=lambda name: _when_it_grew(norms[name], calm))
    return Growth(
        tuple(each.step for each in points),
        _stored([each.loss for each in points]),
        _stored([each.rate for each in points]),
        tuple((name, _stored(norms[name])) for name in first[:_LAYERS]),
    )


def _when_it_grew(norms: list[float], calm: int) -> tuple[int, float]:
    """Sorts by the first high value, and then by how high it is."""
    baseline = median([each for each in norms[:calm] if 0 < each < math.inf] or [math.inf])
    high = ((index, -each / baseline) for index, each in enumerate(norms[calm:]) if each >= _HIGH * baseline)
    return next((each for each in high if not math.isnan(each[1])), (len(norms), 0.0))


def _stored(values: list[float]) -> tuple[float | None, ...]:
    rounded = (float(f"{each:.4g}") for each in values)
    return tuple(each if math.isfinite(each) else None for each in rounded)
