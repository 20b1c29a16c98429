"""Values over steps, joined across records and thinned to what a chart can show."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Series:
    """A curve: one value for each of its steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    def __getitem__(self, which: NDArray[Any]) -> Series:
        return Series(self.steps[which], self.values[which])

    def between(self, first: float, last: float) -> Series:
        """The points from step `first` to step `last`, both included."""
        return self[(self.steps >= first) & (self.steps <= last)]


def joined(parts: Iterable[Series]) -> Series:
    """The parts as one series. Where steps go backwards, as after a resume, the later pass replaces the earlier."""
    parts = [Series(np.empty(0, np.int64), np.empty(0)), *parts]  # NumPy cannot concatenate nothing
    whole = Series(np.concatenate([part.steps for part in parts]), np.concatenate([part.values for part in parts]))
    # A point stands if all later ones have higher steps.
    lowest_from_here = np.minimum.accumulate(whole.steps[::-1])[::-1]
    stands = np.ones(len(whole.steps), dtype=bool)
    stands[:-1] = whole.steps[:-1] < lowest_from_here[1:]
    return whole[stands]


def thinned(series: Series, buckets: int) -> Series:
    """Fewer points: the two ends, and each bucket's lowest and highest finite value, so that no spike is lost."""
    size = len(series.steps)
    if size <= 2 * buckets:
        return series
    width = -(-size // buckets)  # rounded up
    starts = np.arange(0, size, width)
    rows = np.pad(series.values, (0, -size % width), constant_values=np.nan).reshape(-1, width)
    finite = np.isfinite(rows)
    lowest = np.where(finite, rows, np.inf).argmin(axis=1)
    highest = np.where(finite, rows, -np.inf).argmax(axis=1)
    return series[np.unique(np.concatenate([[0, size - 1], starts + lowest, starts + highest]))]


def as_json(series: Series) -> list[list[Any]]:
    """Steps and values, as the chart library takes them. A non-finite value is None."""
    values = [value if math.isfinite(value) else None for value in series.values.tolist()]
    return [series.steps.tolist(), values]
