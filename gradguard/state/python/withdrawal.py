"""Which of a step's writes a skip or a rollback takes back."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.state.python.copies import ArrayCopy, Stream, TensorCopy
from gradguard.state.python.data_sets import is_in_the_data
from gradguard.state.python.leaf_gradients import LeafGradient
from gradguard.state.python.pieces import MISSING, Change, Contents, Item, Piece, Tail
from gradguard.tensors import flattened


def after_a_skip(changes: list[Change]) -> list[Change]:
    """The changes that a skip takes back.

    Modules go back whole. Counters and logs elsewhere move on: a loop may end by them, or fetch its next batch.
    """
    changes = [change for change in changes if not _moves_on(change)]
    on_modules = [change for change in changes if change.before.place.is_on_module]
    outside = [change for change in changes if not change.before.place.is_on_module]
    edited = [
        change for change in outside if isinstance(change.before, TensorCopy | LeafGradient) or _is_per_weight(change)
    ]
    return [*on_modules, *edited, *poisoned(outside)]


def poisoned(changes: list[Change]) -> list[Change]:
    """Those that leave a non-finite value for later steps to read, as in a running mean or a queue of features.

    All other carried tensors then go back with them, so that a queue's features keep their labels. So do the numbers
    that a module keeps beside those tensors, such as the queue's pointer.
    """
    found = [change for change in changes if brings_a_bad_value(change)]
    if not found:
        return []
    carried = [*filter(_carries_tensors, changes)]
    homes = {change.before.place.parent for change in carried if change.before.place.is_on_module}
    numbers = [
        change
        for change in changes
        if type(change.before.value) in (int, float) and change.before.place.parent in homes
    ]
    return [*found, *carried, *numbers]


def after_a_rollback(changes: list[Change]) -> list[Change]:
    """The changes that a rollback takes back.

    A hidden state or a memory bank belongs with the weights. A log or a counter does not.
    """
    return [change for change in changes if _carries_tensors(change) or brings_a_bad_value(change)]


def outside_the_data(changes: list[Change]) -> list[Change]:
    """Leave out the changes to data sets.

    Between two batches the loader runs too, and a NaN that it has read or cached is no trace of a bad pass.
    """
    return [change for change in changes if not is_in_the_data(change.before.place)]


def take_back(changes: list[Change]) -> None:
    """Undo these changes.

    An input's new gradient is zeroed, not removed. The user's loop may go on to read an input's gradient, and not
    expect None.
    """
    for before, after in changes:
        before.restore()
        is_an_input = isinstance(before, LeafGradient) and not isinstance(before.owner, nn.Parameter)
        if is_an_input and before.owner.grad is None and after.value is not None:
            before.owner.grad = torch.zeros_like(before.owner)


def _moves_on(change: Change) -> bool:
    """Whether a skip leaves it.

    A rewound stream would draw the same bad value, and a switch to `eval()` holds nothing of the batch.
    """
    return isinstance(change.before, Stream) or change.before.place.name == "training"


def _is_per_weight(change: Change) -> bool:
    """Whether it is an entry under a tensor, as the state is that an optimizer makes on its first step."""
    return isinstance(change.before, Item) and isinstance(change.before.name, Tensor)


def _carries_tensors(change: Change) -> bool:
    """Whether it hands tensors or arrays on to later steps. A name that had no value does not count."""
    before, after = change
    if isinstance(before, Item):
        return before.value is not MISSING and any(map(_is_an_array, flattened([before.value, after.value])))
    if isinstance(before, Contents | Tail):
        return any(map(_is_an_array, flattened(after.value)))
    return isinstance(before, TensorCopy | ArrayCopy)


def brings_a_bad_value(change: Change) -> bool:
    """Whether it leaves a new non-finite value where later steps may read it."""
    if _is_an_output(change):
        return False
    before, after = change
    old = flattened(before.value)
    new = [value for value in _added(before, after) if not _is_finite(value)]
    # Where there were infinities before, or nothing yet, new ones are a mask or a running minimum.
    were_finite = before.value is not None and all(map(_is_finite, old))
    return any(were_finite or _has_nan(value) for value in new)


def _is_an_output(change: Change) -> bool:
    """A name that had no value, and a log of numbers, are for the user's loop to read next, and no step's input."""
    before = change.before
    if isinstance(before, Item):
        return before.value is MISSING or (before.value is None and not _carries_tensors(change))
    is_a_history = isinstance(before.owner, deque) or (before.place.is_on_module and _is_a_filled_list(before))
    return not (_carries_tensors(change) or is_a_history)


def bad_values_in(changes: list[Change]) -> set[int]:
    """The non-finite values that these have added to lists, by `id`."""
    lists = (change for change in changes if isinstance(change.before, Contents | Tail))
    return {id(value) for before, after in lists for value in _added(before, after) if not _is_finite(value)}


def _added(before: Piece, after: Piece) -> list[Any]:
    """The objects in the later value that the earlier one lacks."""
    known = set(map(id, flattened(before.value)))
    return [value for value in flattened(after.value) if id(value) not in known]


def carries(change: Change, values: set[int]) -> bool:
    """Whether it leaves one of these in place, as a hook does that trims a list of recent losses."""
    return bool(values) and not values.isdisjoint(map(id, flattened(change.after.value)))


def starts_with_a_nan(change: Change) -> bool:
    """Whether None has become a non-finite value, as an average does whose first batch is bad."""
    before, after = change
    return isinstance(before, Item) and before.value is None and not _is_finite(after.value)


def _is_a_filled_list(piece: Piece) -> bool:
    return isinstance(piece, Contents | Tail) and bool(piece.value)


def _is_an_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return all_finite([_torch.local_part(value)])
    if isinstance(value, np.ndarray | np.floating):
        return value.dtype.kind not in "fc" or bool(np.isfinite(value).all())
    return not isinstance(value, float) or math.isfinite(value)


def _has_nan(value: Any) -> bool:
    return bool(_torch.local_part(value).isnan().any() if isinstance(value, Tensor) else np.isnan(value).any())
