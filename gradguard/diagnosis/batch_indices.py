"""Which of a dataset's samples a batch holds.

A step's batch is matched with what loaders have lately delivered by its values, never by counting. So prefetching,
a resume or a second loader can cost the answer, but cannot make it wrong.
"""

from __future__ import annotations

import operator
from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from gradguard._torch import LoadedBatch, batches_told_to
from gradguard.state.batches import named_tensors
from gradguard.state.rows import length_of
from gradguard.tensors import is_dense

_MOST_DATASETS = 4
_MOST_BATCHES = 65


class BatchIndices:
    """Finds the dataset index of each row of a batch.

    It holds references to each loader's latest batches: those of one step, and one that was fetched ahead.
    """

    def __init__(self, batches_per_step: int = 1) -> None:
        self._by_dataset: dict[int, deque[LoadedBatch]] = {}
        self._depth = 0
        self.expect(batches_per_step)

    def listening(self) -> AbstractContextManager[None]:
        """A context in which loaders' batches are recorded. Enter it before the loader's iterator is made."""
        return batches_told_to(self._add)

    def expect(self, batches_per_step: int) -> None:
        """Make room for a step of so many batches. The room never shrinks."""
        if (depth := min(batches_per_step + 1, _MOST_BATCHES)) > self._depth:
            self._depth = depth
            self._by_dataset = {key: deque(recent, depth) for key, recent in self._by_dataset.items()}

    def _add(self, loaded: LoadedBatch) -> None:
        if not torch.is_grad_enabled():  # validation
            return
        if loaded.dataset_id not in self._by_dataset:
            latest = list(self._by_dataset.items())[1 - _MOST_DATASETS :]
            self._by_dataset = {**dict(latest), loaded.dataset_id: deque(maxlen=self._depth)}
        self._by_dataset[loaded.dataset_id].append(loaded)

    def indices_of(self, batch: Any, count: int, blamed: Tensor | None = None) -> tuple[int, ...]:
        """Each row's index in its dataset, or nothing. `blamed` decides where several loaders made the batch."""
        holders = self._holders_of(blamed) if blamed is not None else []
        if not holders:  # it may have been changed on its way, and the labels not
            holders = self._holders_of_batch(batch, count)
        answers = {_indices_in(holder, count) for holder in holders}
        return answers.pop() if len(answers) == 1 else ()

    def stacked_together(self, tensors: list[Tensor]) -> bool:
        """Whether one loader has stacked all of them from the same samples, so that each has one entry a sample."""
        if not tensors or not all(map(length_of, tensors)):
            return False
        stacked = [loaded for loaded in self._holders_of(tensors[0]) if _indices_in(loaded, len(tensors[0]))]
        for tensor in tensors[1:]:
            holders = self._holders_of(tensor) if stacked else []
            stacked = [loaded for loaded in stacked if _is_among(loaded, holders)]
        return bool(stacked)

    def _holders_of_batch(self, batch: Any, count: int) -> list[LoadedBatch]:
        """The recent batches on which all of this one's recognisable tensors of `count` rows agree."""
        tensors = (tensor for _, tensor in named_tensors(batch) if length_of(tensor) == count)
        distinctive = filter(_tells_rows_apart, tensors)
        groups = [*filter(None, map(self._holders_of, distinctive))]
        if not groups:
            return []
        return [holder for holder in groups[0] if all(_is_among(holder, group) for group in groups)]

    def _holders_of(self, tensor: Tensor) -> list[LoadedBatch]:
        """The recent batches that hold this very tensor, or else one with its values."""
        if not is_dense(tensor):
            return []
        recent = [loaded for of_dataset in self._by_dataset.values() for loaded in tuple(of_dataset)]
        held = [(loaded, own) for loaded in recent for _, own in named_tensors(loaded.batch)]
        if holders := [loaded for loaded, own in held if own is tensor]:
            return holders
        on_host = tensor.detach().cpu()
        same_shape = ((loaded, own) for loaded, own in held if is_dense(own) and own.shape == tensor.shape)
        return [loaded for loaded, own in same_shape if _equal(own, on_host)]


def _is_among(loaded: LoadedBatch, others: list[LoadedBatch]) -> bool:
    """By identity, since `in` would compare the batches' tensors."""
    return any(loaded is other for other in others)


def _equal(delivered: Tensor, tensor: Tensor) -> bool:
    """Whether the values are the same, but for a cast between float types, which a precision setting may make."""
    if delivered.dtype != tensor.dtype and not (delivered.is_floating_point() and tensor.is_floating_point()):
        return False
    return bool(torch.isclose(delivered.to(tensor), tensor, rtol=0, atol=0, equal_nan=True).all())


def _tells_rows_apart(tensor: Tensor) -> bool:
    """Whether its values can identify a batch. Rows that are all alike would match other batches too."""
    return is_dense(tensor) and (len(tensor) == 1 or bool((tensor != tensor[:1]).any()))


def _indices_in(loaded: LoadedBatch, count: int | None) -> tuple[int, ...]:
    """The dataset indices of a batch of `count` rows, or nothing if its rows may not be in their order.

    A collate function of the user's may sort its samples or leave some out.
    """
    collate = getattr(loaded.collate, "data_collator", loaded.collate)  # transformers wraps the user's own
    package = (getattr(collate, "__module__", None) or "").partition(".")[0]
    if collate is not data.default_collate and package != "transformers":
        return ()
    try:
        indices = tuple(map(operator.index, loaded.indices))
    except TypeError:  # an iterable dataset, or keys that are not numbers
        return ()
    return indices if len(indices) == count else ()
