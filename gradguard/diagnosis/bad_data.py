"""Say where in the data a culprit's bad values are: in which column, and in which of the dataset's samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from gradguard.diagnosis.batch_indices import BatchIndices
from gradguard.diagnosis.evidence import column_of, rows_of
from gradguard.records.incident import Culprit
from gradguard.state.batches import named_tensors
from gradguard.state.rows import length_of


def located(culprits: Sequence[Culprit], batch: Any, batch_indices: BatchIndices) -> list[Culprit]:
    """The culprits, with their bad column and their samples' indices in the dataset filled in.

    `batch` is as it arrived. An op is given samples only where no input is to blame, and most rows are sound.
    """
    tensors = dict(named_tensors(batch))
    blames_an_input = any(culprit.phase == "input" for culprit in culprits)
    indices_by_row_count: dict[int, tuple[int, ...]] = {}

    def locate(culprit: Culprit) -> Culprit:
        if culprit.input in tensors:
            return _with_input(culprit, tensors[culprit.input], batch, batch_indices)
        if blames_an_input or not culprit.samples:
            return culprit
        count = culprit.shape[0]
        if 2 * len(culprit.samples) > count:
            return culprit
        if count not in indices_by_row_count:
            indices_by_row_count[count] = batch_indices.indices_of(batch, count)
        return replace(culprit, dataset_indices=indices_at(culprit.samples, indices_by_row_count[count]))

    return [*map(locate, culprits)]


def indices_at(rows: Sequence[int], indices: tuple[int, ...]) -> tuple[int, ...]:
    """The dataset indices of these rows, each once: a sampler can draw one sample twice."""
    return tuple(dict.fromkeys(indices[row] for row in rows)) if indices else ()


def _with_input(culprit: Culprit, tensor: Tensor, batch: Any, batch_indices: BatchIndices) -> Culprit:
    """Locate a culprit that is one of the batch's own tensors."""
    if not (count := length_of(tensor)):
        return culprit
    mask = ~tensor.isfinite()
    rows = rows_of(mask)
    if len(rows) == count > 1:  # infinities in every row are a mask, not bad samples
        rows = rows_of(tensor.isnan())
    indices = indices_at(rows, batch_indices.indices_of(batch, count, tensor))
    return replace(culprit, bad_column=column_of(mask), dataset_indices=indices)
