"""The parts of a batch that have one entry for each of its rows, and a batch of chosen rows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard.state.batches import named_tensors
from gradguard.state.containers import ATTRIBUTES, MAX_DEPTH, OPAQUE, layout_of

Path = tuple[Any, ...]
"""The keys, positions and attribute names that lead from a batch to a value in it."""
_Replace = Callable[[Path, Any], Any]
"""Gives what is to stand in place of the value at a path."""


def length_of(value: Tensor | np.ndarray) -> int | None:
    """Its number of rows. None for a scalar or a nested tensor."""
    return None if getattr(value, "is_nested", False) or not value.ndim else len(value)


def rows_from(part: Any, order: Sequence[int]) -> Any:
    """A tensor, array or list that holds these rows of `part`."""
    if isinstance(part, Tensor):
        return part.index_select(0, torch.tensor(order, device=part.device))
    if isinstance(part, np.ndarray):
        return part[list(order)]
    return type(part)(part[row] for row in order)


class Rows:
    """A batch's parts: its tensors, arrays and lists of length `count`.

    That length may be chance, and a part then holds no samples.
    """

    def __init__(self, batch: Any, count: int) -> None:
        self.batch = batch
        self.count = count
        self.parts: dict[Path, Any] = {}
        self.others: dict[Path, Any] = {}
        """The numbers, tensors and arrays that have no entry for each row."""
        self.rebuilt(self.parts.setdefault, self.others.setdefault)  # which notes each value, and changes none

    def taken(self, order: Sequence[int]) -> Any:
        """A batch of these rows. Whatever holds no rows is shared with this one."""
        return self.rebuilt(lambda _, part: rows_from(part, order), lambda _, other: other)

    def rebuilt(self, change_part: _Replace, change_other: _Replace) -> Any:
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

            layout = layout_of(value)
            # A mapping that wraps a dict is reached through its attributes. A tokenizer is not.
            if layout is ATTRIBUTES and not (isinstance(value, Mapping) or next(named_tensors(value), None)):
                return value
            children = layout.children(value)
            changed = {key: visit(child, (*path, key)) for key, child in children.items()}
            is_same = all(map(operator.is_, children.values(), changed.values()))
            return value if is_same else layout.with_children(value, changed)

        return visit(self.batch, ())

    def _lists_samples(self, value: Any) -> bool:
        """Whether it is a list with an item for each row, and not one of as many fields that each have all rows."""
        if type(value) not in (list, tuple) or len(value) != self.count:
            return False
        return {length_of(tensor) for _, tensor in named_tensors(value)} != {self.count}
