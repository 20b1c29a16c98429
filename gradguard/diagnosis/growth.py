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
_RISEN = 1.5  # times the baseline
_HIGH = 3.0  # times the baseline
# How far a value must climb after it is first high. Bad data makes it jump, and then stay or fall back.
_LOSS_CLIMB = 10.0
_GRADIENT_CLIMB = 300.0
_LOSS_CLIMB_TO_A_POLE = 100.0
_SWOLLEN = 10.0  # times the weights' earlier norm
_BLOWN_UP = 1000.0  # times the weights' earlier norm
_LATEST = 10  # steps
_ENOUGH_SPIKES = 3  # among those
_LAYERS = 8  # in a report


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
        """The norm of the whole gradient, unscaled. NaN if none was measured."""
        return math.hypot(*self.norms) / self.scale if self.norms else math.nan


@dataclass(frozen=True)
class _Rise:
    """A stretch at the end of a series in which the values stay above their baseline."""

    onset: int
    """The step whose update began it."""
    before: int
    """How many values its baseline rests on, at least."""
    ratios: list[float]
    """To the baseline, of the values since."""

    @property
    def climb(self) -> float:
        """The factor from the first high value to the latest ones.

        Of the latest three it takes the second highest: they may bounce, and the highest may be one bad batch's.
        """
        first = next((ratio for ratio in self.ratios if ratio >= _HIGH), math.inf)
        return sorted([0.0, *self.ratios[-3:]])[-2] / first


def onset_of(points: list[Point], weights_grew: float, at_a_pole: bool) -> int | None:
    """The step at which the run began to diverge, or None if it has not.

    `weights_grew` is the factor by which the weights' norm has grown lately. On the way to a pole the gradient grows by
    itself, so there only the loss counts.
    """
    loss = _rise(points, lambda point: point.loss)
    gradient = _rise(points, lambda point: point.norm)
    rises = [rise for rise in (loss, gradient) if rise]
    bars = [(loss, _LOSS_CLIMB_TO_A_POLE)] if at_a_pole else [(loss, _LOSS_CLIMB), (gradient, _GRADIENT_CLIMB)]
    for rise, bar in bars:
        if rise is None:
            continue
        is_high_on_swollen_weights = weights_grew >= _SWOLLEN and rise.ratios[-1] >= _HIGH * bar
        if rise.climb >= bar or is_high_on_swollen_weights:
            # The other series may have begun to climb first.
            return min(other.onset for other in rises if other is rise or other.climb >= _HIGH)
    if at_a_pole:
        return None
    if held_back := [rise.onset for rise in rises if _is_held_back(points, rise)]:
        return min(held_back)
    if weights_grew >= _BLOWN_UP:  # in a single update, which left no time to grow
        return next((point.step for point in reversed(points) if point.was_taken and math.isfinite(point.norm)), None)
    return None


def _is_held_back(points: list[Point], rise: _Rise) -> bool:
    """Whether a rise is a divergence that skipped spikes have stopped early, at weights that are bad for every batch.

    A stretch of bad data looks the same, but nothing leads up to it: neither a rise, nor a jump in the learning rate.
    """
    spikes = sum(not point.was_taken and math.isfinite(point.norm) for point in points[-_LATEST:])
    if rise.ratios[-1] < _HIGH or spikes < _ENOUGH_SPIKES:
        return False
    rates = [point.rate for point in points if point.was_taken][-_BASELINE:]
    has_lead_in = len(rise.ratios) > 2 and rise.ratios[-2] >= _HIGH
    return has_lead_in or (bool(rates) and rates[-1] >= _HIGH * median(rates) > 0)


def may_be_diverging(points: list[Point]) -> bool:
    """Whether the latest steps stand high. A much lower bar than that of `onset_of`, for what is cheap to put off."""
    rise = _rise(points, lambda point: point.loss)
    if rise is None:  # the gradient counts only at steps whose loss is NaN
        rise = _rise(points, lambda point: point.norm if math.isnan(point.loss) else 0)
    if rise is None or rise.before < _BASELINE // 2:
        return False
    return len(rise.ratios) > 2 and min(rise.ratios[-3:]) >= _HIGH


def _rise(points: list[Point], read: Callable[[Point], float]) -> _Rise | None:
    """The stretch at the record's end in which the values never came back to where they had been."""
    steps, values = _series(points, read)
    if not any(values):
        return None
    if (least := min(values)) <= 0:  # ratios need positive values, and a likelihood's loss has no natural zero
        margin = median(abs(value) for value in values[:_BASELINE]) or min(abs(value) for value in values if value)
        values = [value - least + margin for value in values]
    floors = [*accumulate(reversed(values), min)][::-1]  # the least value from each index on
    for start in range(1, len(values)):
        baseline = median(values[max(start - _BASELINE, 0) : start])
        if floors[start] > baseline and values[-1] > _RISEN * baseline:
            first = next(index for index in range(start, len(values)) if floors[index] > _RISEN * baseline)
            return _Rise(steps[first - 1], first, [value / baseline for value in values[first:]])
    return None


def _series(points: list[Point], read: Callable[[Point], float]) -> tuple[list[int], list[float]]:
    """One finite value for each state of the weights. Of those that skips left it with, the least blames no batch."""
    steps = []
    values = []
    unmoved = []  # the values since the weights last changed
    for point in points:
        if math.isfinite(value := read(point)):
            unmoved.append(value)
        if unmoved and (point.was_taken or point is points[-1]):
            steps.append(point.step)
            values.append(min(unmoved))
            unmoved = []
    return steps, values


def growth_of(points: list[Point], onset: int, layers: Sequence[str]) -> Growth:
    """The curves that a report shows of a divergence, from a baseline before its onset.

    `layers` names the layer of each parameter. Only the layers whose gradients grew first are kept.
    """
    until_onset = sum(point.step <= onset for point in points)
    calm = min(until_onset, _BASELINE)
    points = points[until_onset - calm :]

    members = defaultdict(list)
    for index, name in enumerate(layers):
        members[name].append(index)
    norms = {name: [_norm_of_layer(point, indices) for point in points] for name, indices in members.items()}
    first = sorted((name for name in norms if any(norms[name])), key=lambda name: _when_it_grew(norms[name], calm))
    return Growth(
        tuple(point.step for point in points),
        _stored([point.loss for point in points]),
        _stored([point.rate for point in points]),
        tuple((name, _stored(norms[name])) for name in first[:_LAYERS]),
    )


def _norm_of_layer(point: Point, indices: list[int]) -> float:
    return math.hypot(*(point.norms[index] for index in indices if index < len(point.norms))) / point.scale


def _when_it_grew(norms: list[float], calm: int) -> tuple[int, float]:
    """A key that sorts layers by their first high value, and then by how high it is."""
    baseline = median([norm for norm in norms[:calm] if 0 < norm < math.inf] or [math.inf])
    high = ((index, -norm / baseline) for index, norm in enumerate(norms[calm:]) if norm >= _HIGH * baseline)
    return next((key for key in high if not math.isnan(key[1])), (len(norms), 0.0))


def _stored(values: list[float]) -> tuple[float | None, ...]:
    """The values as a report stores them: to four digits, and None where not finite."""
    rounded = (float(f"{value:.4g}") for value in values)
    return tuple(value if math.isfinite(value) else None for value in rounded)
