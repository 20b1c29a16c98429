"""The parts of a batch that have one entry for each of its rows, and a batch of chosen rows."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard.state.batches import MAX_DEPTH, OPAQUE, attributes_of, named_tensors

Path = tuple[Any, ...]
"""The keys, positions and attribute names that lead from a batch to a value in it."""
Change = Callable[[Path, Any], Any]


def length_of(value: Tensor | np.ndarray) -> int | None:
    return None if getattr(value, "is_nested", False) or not value.ndim else len(value)


def rows_from(part: Any, order: Sequence[int]) -> Any:
    """A tensor, array or list that holds these rows of `part`."""
    if isinstance(part, Tensor):
        return part.index_select(0, torch.tensor(order, device=part.device))
    if isinstance(part, np.ndarray):
        return part[list(order)]
    return type(part)(part[row] for row in order)


class Rows:
    """Tensors, arrays and lists whose length is `count`. That may be chance, and they may be no samples."""

    def __init__(self, batch: Any, count: int) -> None:
        self.batch = batch
        self.count = count
        self.parts: dict[Path, Any] = {}
        self.others: dict[Path, Any] = {}
        """The numbers, tensors and arrays that have no entry for each row."""
        self.rebuilt(self.parts.setdefault, self.others.setdefault)

    def taken(self, order: Sequence[int]) -> Any:
        """A batch of these rows. Whatever holds no rows is shared with this one."""
        return self.rebuilt(lambda _, part: rows_from(part, order), lambda _, other: other)

    def rebuilt(self, change_part: Change, change_other: Change) -> Any:
        """A batch of the same layout. Only the containers of what has changed are copied."""

        def visit(value: Any, path: Path) -> Any:
            if isinstance(value, Tensor | np.ndarray):
                change = change_part if length_of(value) == self.count else change_other
                return change(path, value)
            if isinstance(value, int | float | np.number) and not isinstance(value, bool):
                return change_other(path, value)
            if isinstance(value, OPAQUE) or len(path) == MAX_DEPTH:
                return value
            if path and self._lists_samples(value):
                return change_part(path, value)
            items = _items_of(value)
            changed = {key: visit(item, (*path, key)) for key, item in items.items()}
            is_same = all(map(operator.is_, items.values(), changed.values()))
            return value if is_same else _with_items(value, changed)

        return visit(self.batch, ())

    def _lists_samples(self, value: Any) -> bool:
        """As opposed to a list of as many fields, each of which has all the rows."""
        if type(value) not in (list, tuple) or len(value) != self.count:
            return False
        return {length_of(tensor) for _, tensor in named_tensors(value)} != {self.count}


def _items_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    # A mapping that wraps a dict, as `BatchEncoding` does, is reached through its attributes. A tokenizer is not.
    return attributes_of(value) if isinstance(value, Mapping) or next(named_tensors(value), None) else {}


def _with_items(value: Any, items: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(items.values())
    duplicate = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, dict | list):
            duplicate[key] = item
        else:
            object.__setattr__(duplicate, key, item)
    return duplicate
