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
from gradguard.state.python.data_sets import is_in_the_data
from gradguard.state.python.leaf_gradients import LeafGradient
from gradguard.state.python.pieces import (
    MISSING,
    ArrayCopy,
    Change,
    Contents,
    Item,
    Piece,
    Stream,
    Tail,
    TensorCopy,
)
from gradguard.tensors import flattened


def after_a_skip(changes: list[Change]) -> list[Change]:
    """Modules go back whole. Counters and logs elsewhere move on: a loop may end by them, or fetch its next batch."""
    changes = [each for each in changes if not _moves_on(each)]
    outside = [each for each in changes if not each.before.place.is_on_module]
    edited = [each for each in outside if isinstance(each.before, TensorCopy | LeafGradient) or _is_per_weight(each)]
    return [*(each for each in changes if each.before.place.is_on_module), *edited, *poisoned(outside)]


def poisoned(changes: list[Change]) -> list[Change]:
    """Those that leave a non-finite value for later steps to read, as in a running mean or a queue of features.

    All other carried tensors then go back with them, so that a queue's features keep their labels. So do the numbers
    that a module keeps beside those tensors, such as the queue's pointer.
    """
    found = [each for each in changes if brings_a_bad_value(each)]
    if not found:
        return []
    carried = [*filter(_carries_tensors, changes)]
    homes = {each.before.place.parent for each in carried if each.before.place.is_on_module}
    numbers = [
        each for each in changes if type(each.before.value) in (int, float) and each.before.place.parent in homes
    ]
    return [*found, *carried, *numbers]


def after_a_rollback(changes: list[Change]) -> list[Change]:
    """A hidden state or a memory bank belongs with the weights. A log or a counter does not."""
    return [each for each in changes if _carries_tensors(each) or brings_a_bad_value(each)]


def outside_the_data(changes: list[Change]) -> list[Change]:
    """Between two batches the loader runs too, and a NaN that it has read or cached is no trace of a bad pass."""
    return [each for each in changes if not is_in_the_data(each.before.place)]


def take_back(changes: list[Change]) -> None:
    """The user's loop may go on to read an input's gradient, and not expect None."""
    for before, after in changes:
        before.restore()
        is_an_input = isinstance(before, LeafGradient) and not isinstance(before.owner, nn.Parameter)
        if is_an_input and before.owner.grad is None and after.value is not None:
            before.owner.grad = torch.zeros_like(before.owner)


def _moves_on(change: Change) -> bool:
    """A rewound stream would draw the same bad value, and a switch to `eval()` holds nothing of the batch."""
    return isinstance(change.before, Stream) or change.before.place.name == "training"


def _is_per_weight(change: Change) -> bool:
    """As the state is that an optimizer makes on its first step."""
    return isinstance(change.before, Item) and isinstance(change.before.name, Tensor)


def _carries_tensors(change: Change) -> bool:
    before, after = change
    if isinstance(before, Item):
        return before.value is not MISSING and any(map(_is_an_array, flattened([before.value, after.value])))
    if isinstance(before, Contents | Tail):
        return any(map(_is_an_array, flattened(after.value)))
    return isinstance(before, TensorCopy | ArrayCopy)


def brings_a_bad_value(change: Change) -> bool:
    """A name that had no value, and a log of numbers, are for the user's loop to read next, and no step's input."""
    before, after = change
    if isinstance(before, Item):
        is_an_output = before.value is MISSING or (before.value is None and not _carries_tensors(change))
    else:
        is_a_history = isinstance(before.owner, deque) or (before.place.is_on_module and _is_a_filled_list(before))
        is_an_output = not (_carries_tensors(change) or is_a_history)
    if is_an_output:
        return False
    old = flattened(before.value)
    new = [each for each in _added(before, after) if not _is_finite(each)]
    # Where there were infinities before, or nothing yet, new ones are a mask or a running minimum.
    were_finite = before.value is not None and all(map(_is_finite, old))
    return any(were_finite or _has_nan(each) for each in new)


def bad_values_in(changes: list[Change]) -> set[int]:
    """The non-finite values that these have added to lists, by `id`."""
    lists = (each for each in changes if isinstance(each.before, Contents | Tail))
    return {id(value) for before, after in lists for value in _added(before, after) if not _is_finite(value)}


def _added(before: Piece, after: Piece) -> list[Any]:
    known = set(map(id, flattened(before.value)))
    return [each for each in flattened(after.value) if id(each) not in known]


def carries(change: Change, values: set[int]) -> bool:
    """Whether it leaves one of these in place, as a hook does that trims a list of recent losses."""
    return bool(values) and not values.isdisjoint(map(id, flattened(change.after.value)))


def starts_with_a_nan(change: Change) -> bool:
    """As an average does that begins at None, if its first batch is bad."""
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
