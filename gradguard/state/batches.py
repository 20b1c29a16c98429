"""Walk and copy batches of any common shape: tuples, mappings, dataclasses and plain objects."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradguard import _torch
from gradguard.records.reasons import Reason

OPAQUE = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, nn.Module, Iterator)
_TENSORS = frozenset({Tensor})
MAX_DEPTH = 8  # also ends reference cycles
_EDITED = Reason(
    "edits_batch",
    "the step edited its batch in place, so it could not be replayed; from now on batches are copied first",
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
    elif isinstance(batch, Mapping):
        for key, item in batch.items():
            yield from named_tensors(item, f"{path}[{key!r}]", depth + 1)
    elif isinstance(batch, list | tuple):
        steps = [f".{name}" for name in getattr(batch, "_fields", ())] or (f"[{i}]" for i in range(len(batch)))
        for step, item in zip(steps, batch, strict=True):
            yield from named_tensors(item, path + step, depth + 1)
    else:
        for name, item in attributes_of(batch).items():
            yield from named_tensors(item, f"{path}.{name}", depth + 1)


class RecordedBatch:
    """A batch as it arrived, whatever the step then does to its containers.

    Tensors are only referenced unless `clone` is set, so an edit in place spoils the record. See `was_edited`.
    """

    __slots__ = ("_error", "_is_clone", "_tensors", "_tracked", "_versions", "batch")

    def __init__(self, batch: Any, clone: bool) -> None:
        self._is_clone, kind = clone, type(batch)
        self._error: str | None = None
        if (
            not clone
            and kind in (dict, list, tuple)
            and _TENSORS.issuperset(map(type, items := batch.values() if kind is dict else batch))
        ):
            self.batch, self._tensors = kind(batch), [*items]  # the usual batch, on every step
        else:
            self._tensors = []
            try:
                self.batch = _rebuilt(batch, self._noted)
            except Exception as error:  # it depends on the data, and a rank that stood aside would strand the others
                self.batch, self._error = batch, repr(error)
        self._versions = _torch.versions(self._tensors)
        self._tracked = {each: each.is_leaf and each.grad is None for each in self._tensors if each.requires_grad}
        """Those that arrived with `requires_grad`, and whether each was a leaf with no gradient yet."""

    def _noted(self, leaf: Tensor | np.ndarray) -> Tensor | np.ndarray:
        if not isinstance(leaf, Tensor):
            return leaf.copy()  # an array has no version to show an edit by
        self._tensors.append(leaf)
        return _cloned(leaf) if self._is_clone else leaf

    def was_edited(self) -> bool:
        return self._versions != _torch.versions(self._tensors)

    def why_no_replay(self) -> Reason | None:
        """Why a replay cannot have the batch as it arrived."""
        if self._error is not None:
            return Reason("batch_not_copied", f"the step's batch could not be copied: {self._error}")
        return _EDITED if self.was_edited() and not self._is_clone else None

    def fresh_copy(self) -> Any:
        return _rebuilt(self.batch, self._as_it_arrived)

    def _as_it_arrived(self, leaf: Tensor | np.ndarray) -> Tensor | np.ndarray:
        """A step may ask for an input's gradient, as an attack does, and each pass would add to that."""
        if not isinstance(leaf, Tensor) or not leaf.requires_grad:
            return _cloned(leaf)
        if leaf not in self._tracked:
            return leaf.detach().clone()
        if self._tracked[leaf] and not isinstance(leaf, nn.Parameter):
            leaf.grad = None
        return leaf


def _cloned(leaf: Tensor | np.ndarray) -> Tensor | np.ndarray:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf if leaf.requires_grad else leaf.clone()  # a copy would cut it off from its gradient


def attributes_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def _rebuilt(batch: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """New containers of the same types, with `change` applied to each tensor and array."""
    kind = type(batch)
    if kind is dict and depth < MAX_DEPTH:
        return {key: _rebuilt(item, change, depth + 1) for key, item in batch.items()}
    if (kind is list or kind is tuple) and depth < MAX_DEPTH:
        return kind([_rebuilt(item, change, depth + 1) for item in batch])
    if kind is Tensor or isinstance(batch, Tensor | np.ndarray):
        return change(batch)
    if isinstance(batch, OPAQUE) or depth == MAX_DEPTH:
        return batch

    def inner(item: Any) -> Any:
        return _rebuilt(item, change, depth + 1)

    if isinstance(batch, tuple):
        return batch._make(map(inner, batch)) if hasattr(batch, "_make") else _shared(batch, change)
    if not isinstance(batch, dict | list) and next(named_tensors(batch, depth=depth), None) is None:
        return batch  # a tokenizer, a path, a file
    duplicate = copy.copy(batch)
    if isinstance(batch, dict):
        for key, item in batch.items():
            duplicate[key] = inner(item)
    elif isinstance(batch, list):
        duplicate[:] = map(inner, batch)
    else:
        # Through its attributes, a mapping that wraps a dict gets its own, which `copy` alone would share.
        for name, item in attributes_of(batch).items():
            if isinstance(item, Tensor | list | tuple | MutableMapping) or dataclasses.is_dataclass(item):
                object.__setattr__(duplicate, name, inner(item))
            else:
                _shared(item, change)
    return duplicate


def _shared(value: Any, change: Callable[[Any], Any]) -> Any:
    """What cannot be rebuilt is used as it is. Its tensors are still shown to `change`, so that an edit is noticed."""
    for _, tensor in named_tensors(value):
        change(tensor)
    return value
