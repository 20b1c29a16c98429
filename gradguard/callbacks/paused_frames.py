"""Give a paused `training_step` the variables of the replay that repaired it.

Under manual optimization the first pass goes on after the optimizer's step, and may log or keep earlier results:
a loss term, the gradient's norm, features for a queue. Those must be the repaired pass's.
"""

from __future__ import annotations

import ctypes
import dis
import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

from gradguard.diagnosis.graph import leaf_of
from gradguard.ops import all_finite
from gradguard.state.python.code import is_a_frameworks
from gradguard.tensors import flattened, floats_in, is_dense

_DEEPEST = 2

Variables = dict[CodeType, dict[str, Any]]
"""By function."""


def users_frames(innermost: FrameType | None, outermost: FrameType | None) -> list[FrameType]:
    frames, frame = [], innermost
    while frame is not None and frame is not outermost:
        if not is_a_frameworks(frame.f_globals.get("__name__")) and frame.f_globals.get("__name__") != "contextlib":
            frames.append(frame)
        frame = frame.f_back
    return frames


def variables_of(frames: list[FrameType]) -> Variables:
    return {frame.f_code: dict(frame.f_locals) for frame in frames}


def is_in_a_loop(frame: FrameType) -> bool:
    """A `for` loop's iterator is no variable, and goes on with the first pass's batch."""
    loops = (each for each in dis.get_instructions(frame.f_code) if each.opname == "FOR_ITER")
    return any(each.offset < frame.f_lasti < each.argval for each in loops)


def hand_over(replayed: Variables, paused: list[FrameType], untrained: set[Tensor]) -> bool:
    """Rebind the variables whose numbers differ, and return whether all could be. Open files stay the first pass's.

    So does what is made of `untrained`, the weights of an optimizer that has yet to step. It will go back through that
    graph, which a replay may have left unfit for it.
    """
    is_complete = True
    for frame in paused:
        own = frame.f_locals
        for name, value in replayed.get(frame.f_code, {}).items():
            if name not in own or own[name] is value or not _is_stale(own[name], value):
                continue
            if untrained and untrained.intersection(_leaves_behind([*_numbers_in(value)])):
                is_complete = False
            else:
                own[name] = value
        if sys.version_info < (3, 13):  # since then `f_locals` writes through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return is_complete


def _is_stale(old: Any, new: Any) -> bool:
    before, after = [*_numbers_in(old)], [*_numbers_in(new)]
    if len(before) == len(after) and all(map(_are_equal, before, after)):
        return False
    return _are_finite(after) or not _are_finite(before)  # or it has an earlier repair, which this replay did not need


def _are_finite(values: list[Any]) -> bool:
    return all_finite(floats_in(values)) and all(math.isfinite(each) for each in values if isinstance(each, float))


def _leaves_behind(values: list[Any]) -> Iterator[Tensor | None]:
    seen = {each.grad_fn for each in values if isinstance(each, Tensor)} | {None}
    pending = [*filter(None, seen)]
    while pending:
        yield leaf_of(node := pending.pop())
        children = {child for child, _ in node.next_functions} - seen
        seen |= children
        pending += filter(None, children)


def _numbers_in(value: Any, depth: int = 0) -> Iterator[Any]:
    for leaf in flattened(value):
        if is_dense(leaf):
            yield from (leaf, leaf.grad) if (leaf.is_leaf or leaf.retains_grad) and is_dense(leaf.grad) else (leaf,)
        elif isinstance(leaf, int | float | np.number | np.ndarray):
            yield leaf
        elif depth < _DEEPEST and not (callable(leaf) or isinstance(leaf, AbstractContextManager | Iterator)):
            yield from _numbers_in(getattr(leaf, "__dict__", {}), depth + 1)  # a distribution, or a model's outputs


def _are_equal(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old is new or (old.device == new.device and old.equal(new))
    return type(old) is type(new) and np.array_equal(old, new)
