"""Hear which indices a `DataLoader` has fetched for each batch. Nothing is drawn or fetched a second time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradguard.monkeypatch import patched

_PENDING = "_gradguard_indices"
"""An attribute put on each iterator: by task number, the indices of the batches that it has yet to give out."""


class LoadedBatch(NamedTuple):
    """A batch that a loader has given out, and where it came from."""

    batch: Any
    indices: Any
    """As the sampler gave them; None if they are not known."""
    collate: Any
    dataset_id: int


Listener = Callable[[LoadedBatch], None]

# Guards need not end in the order in which they began, so they share one pair of patches.
_listeners: list[Listener] = []
_patches = ExitStack()


@contextmanager
def batches_told_to(listener: Listener) -> Iterator[None]:
    """Tell the listener of each batch that any `DataLoader` gives out.

    The patches are on the class, since workers are sent their first indices while the iterator is being made.
    """
    if not _listeners:
        for name, wrap in (("_next_index", _noting_indices), ("__next__", _telling_listeners)):
            _patches.enter_context(patched(_BaseDataLoaderIter, name, wrap(getattr(_BaseDataLoaderIter, name))))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _patches.close()


def _noting_indices(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def next_index(self: Any) -> Any:
        indices = plain(self)
        state = self.__dict__
        if state.get("_auto_collation") and state.get("_in_order", True):
            task = state.get("_send_idx", 0)  # only workers' tasks are numbered
            kept = indices[:] if type(indices) is list else indices  # a sampler may go on to reuse its list
            state.setdefault(_PENDING, {})[task] = kept
        return indices

    return next_index


def _telling_listeners(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def next_batch(self: Any) -> Any:
        batch = plain(self)
        state = self.__dict__
        indices = None
        if _PENDING in state:
            task = state.get("_rcvd_idx", 1) - 1
            indices = state[_PENDING].pop(task, None)
        as_it_is = batch.copy() if type(batch) in (dict, list) else batch  # the step may edit the container
        collate = state.get("_collate_fn")
        dataset_id = id(state.get("_dataset"))
        for listener in tuple(_listeners):
            try:
                listener(LoadedBatch(as_it_is, indices, collate, dataset_id))
            except Exception:  # a culprit is good without its samples' indices
                continue
        return batch

    return next_batch
