"""Hear which indices a `DataLoader` has fetched for each batch. Nothing is drawn or fetched a second time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradguard.monkeypatch import patched

_PENDING = "_gradguard_indices"


class Delivery(NamedTuple):
    batch: Any
    indices: Any
    """As the sampler gave them; None if they are not known."""
    collate: Any
    dataset_id: int


Listener = Callable[[Delivery], None]

# Guards need not end in the order in which they began, so they share one pair of patches.
_listeners: list[Listener] = []
_patches = ExitStack()


@contextmanager
def deliveries_told_to(listener: Listener) -> Iterator[None]:
    """The patches are on the class, since workers are sent their first indices while the iterator is being made."""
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
        indices, state = plain(self), self.__dict__
        if state.get("_auto_collation") and state.get("_in_order", True):
            # Workers' tasks are numbered. A sampler may go on to reuse its list.
            state.setdefault(_PENDING, {})[state.get("_send_idx", 0)] = indices[:] if type(indices) is list else indices
        return indices

    return next_index


def _telling_listeners(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def next_batch(self: Any) -> Any:
        batch, state = plain(self), self.__dict__
        indices = state[_PENDING].pop(state.get("_rcvd_idx", 1) - 1, None) if _PENDING in state else None
        as_it_is = batch.copy() if type(batch) in (dict, list) else batch
        source = state.get("_collate_fn"), id(state.get("_dataset"))
        for listener in tuple(_listeners):
            try:
                listener(Delivery(as_it_is, indices, *source))
            except Exception:  # a culprit is good without its samples' indices
                continue
        return batch

    return next_batch
