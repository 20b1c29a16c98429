"""The values beside a batch's rows that may have been computed from all of them, such as a number of tokens.

The guard cannot compute them again for fewer rows. So a step that reads one keeps all its rows, or is skipped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard.diagnosis.batch_indices import BatchIndices
from gradguard.state.batches import Variables
from gradguard.state.rows import Path, Rows, rows_from
from gradguard.tensors import is_dense

_MOST_CLASSES = 2**16


def possible_totals(rows: Rows, kept: Sequence[int], batch_indices: BatchIndices) -> set[Path]:
    """The paths of the values that may be totals, and would be stale if only the rows in `kept` were left.

    That is whatever came in one container with the rows, unless a loader stacked it from samples of its own. A
    closure's other variables are mostly settings, so each counts only if it equals a total that the drop changes.
    """
    holders = {path[:1] for path in rows.parts}
    is_closure = isinstance(rows.batch, Variables)
    values = {path: value for path, value in rows.others.items() if not _holds_text(value)}
    loose = {path: value for path, value in values.items() if is_closure and path[:1] not in holders}
    stacked = {path for path, value in values.items() if is_dense(value) and batch_indices.stacked_together([value])}
    beside = values.keys() - loose.keys() - stacked
    if not loose:
        return beside
    stale = [total for part in rows.parts.values() for total in _stale_totals(part, kept)]
    numbers = np.array([total for total in stale if not total.ndim])
    return beside | {path for path, value in loose.items() if _is_among(_as_array(value), numbers, stale)}


def _is_among(value: np.ndarray | None, numbers: np.ndarray, totals: list[np.ndarray]) -> bool:
    """Whether the value equals one of the totals, of which `numbers` are the scalar ones.

    Its reciprocal counts too, since a total is often kept as the factor that normalizes by it.
    """
    if value is None or not value.size:
        return False
    with np.errstate(all="ignore"):
        forms = value.squeeze(), 1 / value.squeeze()
    if value.size == 1:
        return any(_are_close(form, numbers).any() for form in forms)
    return any(form.shape == total.shape and _are_close(form, total).all() for form in forms for total in totals)


def _stale_totals(part: Any, kept: Sequence[int]) -> Iterator[np.ndarray]:
    """The part's totals that are different for the kept rows alone."""
    remaining = dict(_totals_of(rows_from(part, kept)))
    for name, total in _totals_of(part):
        after = remaining.get(name)
        if after is None or total.shape != after.shape or not _are_close(total, after).all():
            yield total


def _totals_of(part: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The part's sizes, counts, sums and moments, each with a name: over everything, and over the rows alone."""
    yield "rows", np.array(float(len(part)))
    if isinstance(part, list | tuple) and all(isinstance(entry, Sized) for entry in part):
        with suppress(TypeError):  # a tensor with no dimension has no length
            yield "lengths", np.array(float(sum(map(len, part))))
    values = _as_array(part)
    if values is not None and values.size:
        yield from _totals_of_numbers(values)


def _totals_of_numbers(values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for dimensions in range(2, values.ndim + 1):
        yield f"size of {dimensions}", np.array(float(math.prod(values.shape[:dimensions])))
    is_finite = np.isfinite(values)
    known = np.where(is_finite, values, 0)
    summands = {
        "sum": known,
        "finite": is_finite,
        "nonzero": values != 0,
        "positive": values > 0,
        "not least": values != known.min(),
        "not most": values != known.max(),
        "not negative": values >= 0,
    }
    for name, summand in summands.items():
        for axis in (None, 0):
            yield f"{name} over {axis}", np.asarray(summand.sum(axis), dtype=float)
            yield f"mean {name} over {axis}", np.asarray(summand.mean(axis), dtype=float)
    if len(values) > 1:
        for axis in (None, 0):
            for correction in (0, 1):
                yield f"deviation {correction} over {axis}", np.asarray(known.std(axis, ddof=correction))
    may_be_labels = known.min() >= 0 and known.max() < _MOST_CLASSES and (known == known.round()).all()
    if may_be_labels:
        counts = np.bincount(known.astype(int).ravel()).astype(float)
        yield "classes", counts
        yield "shares of classes", counts / counts.sum()


def _as_array(value: Any) -> np.ndarray | None:
    """The value as an array of doubles. None for what holds no real numbers."""
    if isinstance(value, Tensor):
        return value.detach().cpu().to(torch.float64).numpy() if is_dense(value) and not value.is_complex() else None
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float | np.number) for item in value):
        return None
    array = np.asarray(value)
    return array.astype(float) if array.dtype.kind in "biuf" else None


def _holds_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "biufc"


def _are_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.abs(first - second) <= 1e-5 * np.abs(second)
