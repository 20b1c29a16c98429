"""Find a batch's tensors, and keep the batch as it arrived, for replays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradguard import _torch
from gradguard.records.reasons import Reason
from gradguard.state.containers import ATTRIBUTES, MAX_DEPTH, OPAQUE, Visit, layout_of, named_children

_TENSORS = frozenset({Tensor})
_EDITED = Reason(
    "edits_batch",
    "the step edited its batch in place, so it could not be replayed; from now on batches are copied first",
)
_EDITED_UNCOPIED = Reason(
    "edits_uncopied_batch",
    "the step edited a part of its batch that the guard cannot copy, such as an object inside another",
)


class Variables(dict[str, Any]):
    """What a closure reads, by name. It stands in for the batch."""


def named_tensors(batch: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its path, such as `[0]['image']` or `.labels`."""
    if isinstance(batch, Tensor):
        yield path, batch
    elif isinstance(batch, OPAQUE) or depth == MAX_DEPTH:
        return
    elif isinstance(batch, Variables):
        for name, item in batch.items():
            yield from named_tensors(item, name, depth + 1)
    else:
        for step, child in named_children(batch):
            yield from named_tensors(child, path + step, depth + 1)


class RecordedBatch:
    """A batch as it arrived, whatever the step then does to its containers.

    Tensors are only referenced unless `clone` is set, so an edit in place spoils the record. See `was_edited`.
    """

    __slots__ = ("_error", "_is_clone", "_shared", "_tensors", "_tracked", "_versions", "batch")

    def __init__(self, batch: Any, clone: bool) -> None:
        self._is_clone = clone
        self._error: str | None = None
        self._shared: tuple[tuple[Any, list[Tensor]], ...] = ()
        """The parts that the record has in common with the step's own batch, each with the tensors that it held."""

        kind = type(batch)
        is_flat = False
        if not clone and kind in (dict, list, tuple):
            items = batch.values() if kind is dict else batch
            is_flat = _TENSORS.issuperset(map(type, items))
        if is_flat:  # the usual batch, on every step, needs no walk
            self.batch = kind(batch)
            self._tensors = [*items]
        else:
            self._tensors = []
            try:
                self.batch = _rebuilt(batch, self._noted, self._note_shared)
            except Exception as error:  # it depends on the data, and a rank that stood aside would strand the others
                self.batch = batch
                self._error = repr(error)

        self._versions = _torch.versions(self._tensors)
        self._tracked = {leaf: leaf.is_leaf and leaf.grad is None for leaf in self._tensors if leaf.requires_grad}
        """Those that arrived with `requires_grad`, and whether each was a leaf with no gradient yet."""

    def _noted(self, leaf: Tensor | np.ndarray) -> Tensor | np.ndarray:
        """What the record keeps of a tensor or an array. A tensor is also listed, for `was_edited`."""
        if not isinstance(leaf, Tensor):
            return leaf.copy()  # an array has no version to show an edit by
        self._tensors.append(leaf)
        return _cloned(leaf) if self._is_clone else leaf

    def _note_shared(self, part: Any) -> None:
        if not isinstance(part, OPAQUE):
            tensors = _tensors_in(part)
            self._tensors += tensors
            self._shared += ((part, tensors),)

    def was_edited(self) -> bool:
        """Whether one of the batch's own tensors has been written in place since it arrived."""
        return self._versions != _torch.versions(self._tensors)

    def why_no_replay(self) -> Reason | None:
        """Why a replay cannot have the batch as it arrived."""
        if self._error is not None:
            return Reason("batch_not_copied", f"the step's batch could not be copied: {self._error}")
        if self._has_lost_an_uncopied_tensor():
            return _EDITED_UNCOPIED
        return _EDITED if self.was_edited() and not self._is_clone else None

    def _has_lost_an_uncopied_tensor(self) -> bool:
        """Whether a tensor that not even `clone` copies has been written in place, or replaced."""
        if any([*map(id, tensors)] != [*map(id, _tensors_in(part))] for part, tensors in self._shared):
            return True
        uncopied = {*self._tracked, *(tensor for _, tensors in self._shared for tensor in tensors)}
        versions = zip(self._tensors, self._versions, _torch.versions(self._tensors), strict=True)
        return any(before != now and tensor in uncopied for tensor, before, now in versions)

    def fresh_copy(self) -> Any:
        """The batch for one replay, which may edit it."""
        return _rebuilt(self.batch, self._as_it_arrived, self._forget_gradients_in)

    def _forget_gradients_in(self, shared: Any) -> None:
        for tensor in _tensors_in(shared):
            if tensor in self._tracked:
                self._as_it_arrived(tensor)

    def _as_it_arrived(self, leaf: Tensor | np.ndarray) -> Tensor | np.ndarray:
        """What a replay gets of a tensor or an array.

        A step may ask for an input's gradient, as an attack does, and each pass would add to that.
        """
        if not isinstance(leaf, Tensor) or not leaf.requires_grad:
            return _cloned(leaf)
        if leaf not in self._tracked:
            return leaf.detach().clone()
        if self._tracked[leaf] and not isinstance(leaf, nn.Parameter):
            leaf.grad = None
        return leaf


def _tensors_in(part: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(part)]


def _cloned(leaf: Tensor | np.ndarray) -> Tensor | np.ndarray:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf if leaf.requires_grad else leaf.clone()  # a copy would cut it off from its gradient


def _rebuilt(batch: Any, change: Visit, share: Visit, depth: int = 0) -> Any:
    """New containers of the same types, with `change` applied to each tensor and array.

    A part that is not safe to copy is used as it is, and shown to `share`.
    """
    kind = type(batch)
    # A nested batch comes here on every step, and the exact built-in types need no layout.
    if kind is dict and depth < MAX_DEPTH:
        return {key: _rebuilt(item, change, share, depth + 1) for key, item in batch.items()}
    if (kind is list or kind is tuple) and depth < MAX_DEPTH:
        return kind([_rebuilt(item, change, share, depth + 1) for item in batch])
    if kind is Tensor or isinstance(batch, Tensor | np.ndarray):
        return change(batch)
    if isinstance(batch, OPAQUE) or depth == MAX_DEPTH:
        return batch

    layout = layout_of(batch)
    if layout is ATTRIBUTES and next(named_tensors(batch, depth=depth), None) is None:
        return batch  # a tokenizer, a path, a file

    def copy_child(child: Any) -> Any:
        return _rebuilt(child, change, share, depth + 1)

    return layout.copied(batch, copy_child, share)
