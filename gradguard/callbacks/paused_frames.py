"""Give a paused `training_step` the variables of the replay that repaired it.

Under manual optimization the first pass goes on after the optimizer's step, and may log or keep earlier results:
a loss term, the gradient's norm, features for a queue. Those must be the repaired pass's.
"""

from __future__ import annotations

import ctypes
import dis
import math
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

from gradguard.diagnosis.graph import leaves_behind
from gradguard.ops import all_finite
from gradguard.state.python.code import is_a_frameworks
from gradguard.tensors import flattened, floats_in, is_dense

_DEEPEST = 2  # how many levels of objects' attributes are searched for numbers

Variables = dict[CodeType, dict[str, Any]]
"""Local variables, by function and then by name."""


@dataclass(eq=False)
class Stale:
    """A variable that still has the failed pass's value."""

    code: CodeType
    name: str
    old: Any
    new: Any


def users_frames(innermost: FrameType | None, outermost: FrameType | None) -> list[FrameType]:
    """The frames of the user's own code, from `innermost` out to `outermost`, which is left out."""
    frames = []
    frame = innermost
    while frame is not None and frame is not outermost:
        module = frame.f_globals.get("__name__")
        if not is_a_frameworks(module) and module != "contextlib":
            frames.append(frame)
        frame = frame.f_back
    return frames


def variables_of(frames: list[FrameType]) -> Variables:
    return {frame.f_code: dict(frame.f_locals) for frame in frames}


def loops_over_data(frame: FrameType) -> bool:
    """Whether the frame is paused inside a `for` loop over tensors or arrays.

    Such a loop's iterator is no variable, and would go on with the first pass's batch.
    """
    instructions = [*dis.get_instructions(frame.f_code)]
    for index, start in enumerate(instructions):
        if start.opname == "FOR_ITER" and start.offset < frame.f_lasti < start.argval:
            targets = takewhile(_binds_a_target, instructions[index + 1 :])
            values = [frame.f_locals.get(name) for target in targets for name in flattened(target.argval)]
            if any(isinstance(value, Tensor | np.ndarray) for value in flattened(values)):
                return True
    return False


def _binds_a_target(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("STORE_", "UNPACK_"))


def stale_variables(replayed: Variables, paused: list[FrameType], kept: Iterable[Any]) -> list[Stale]:
    """The paused variables whose numbers differ in the replay. Open files and unchanged graphs are not among them.

    `kept` are the objects that outlast the step. If the replay has made one of those, as by `self.memory = []`, its
    variable is stale whatever it holds: a later write through the first pass's would be lost.
    """
    kept_identities = set(map(_identity_of, kept))
    stale = []
    for frame in paused:
        replays_own = replayed.get(frame.f_code, {})
        for name, old in frame.f_locals.items():
            new = replays_own.get(name, old)
            if new is old:
                continue
            names_another_object = _identity_of(new) in kept_identities and _identity_of(new) != _identity_of(old)
            if names_another_object or _is_stale(old, new):
                stale.append(Stale(frame.f_code, name, old, new))
    return stale


def hand_over(stale: list[Stale], paused: list[FrameType], untrained: set[Tensor]) -> list[Stale]:
    """Rebind these variables, and return the ones that must wait.

    They are made of `untrained`, the weights of an optimizer that has yet to step. It may go back through their graph,
    which a replay may have left unfit for that.
    """
    waiting = []
    if untrained:
        waiting = [variable for variable in stale if untrained.intersection(leaves_behind(_numbers_in(variable.new)))]
    for variable in waiting:
        _pass_on_retained_gradients(variable)
    for frame in paused:
        own = frame.f_locals
        for variable in stale:
            is_still_there = variable.code is frame.f_code and own.get(variable.name) is variable.old
            if is_still_there and variable not in waiting:
                own[variable.name] = variable.new
        if sys.version_info < (3, 13):  # since then `f_locals` writes through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return waiting


def _pass_on_retained_gradients(variable: Stale) -> None:
    """Give a variable that must keep its graph the gradients that the replay has retained."""
    before = [value for value in _numbers_in(variable.old) if is_dense(value) and value.retains_grad]
    after = [value for value in _numbers_in(variable.new) if is_dense(value) and value.retains_grad]
    for old, new in zip(before, after, strict=False):
        if (old.shape, old.dtype) == (new.shape, new.dtype):
            old.grad = new.grad


def _identity_of(value: Any) -> Hashable:
    """The same for two values if a write to one shows in the other: a tensor and its view, an object and its dict."""
    if is_dense(value) and not value.requires_grad and value.numel():
        return value.device, value.untyped_storage().data_ptr()
    if type(value) is np.ndarray and value.base is not None:
        return id(value.base)
    attributes = getattr(value, "__dict__", None)
    return id(attributes if type(attributes) is dict else value)


def _is_stale(old: Any, new: Any) -> bool:
    """Whether the replay's value should take the first pass's place."""
    before = [*_numbers_in(old)]
    after = [*_numbers_in(new)]
    if len(before) == len(after) and all(map(_are_equal, before, after)):
        return False
    return _are_finite(after) or not _are_finite(before)  # or it has an earlier repair, which this replay did not need


def _are_finite(values: list[Any]) -> bool:
    return all_finite(floats_in(values)) and all(math.isfinite(value) for value in values if isinstance(value, float))


def _numbers_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, gradients, arrays and numbers that a variable holds."""
    for leaf in flattened(value):
        if is_dense(leaf):
            keeps_a_gradient = leaf.is_leaf or leaf.retains_grad
            yield leaf
            if keeps_a_gradient and is_dense(leaf.grad):
                yield leaf.grad
        elif isinstance(leaf, int | float | np.number | np.ndarray):
            yield leaf
        elif depth < _DEEPEST and not (callable(leaf) or isinstance(leaf, AbstractContextManager | Iterator)):
            yield from _numbers_in(getattr(leaf, "__dict__", {}), depth + 1)  # a distribution, or a model's outputs


def _are_equal(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old is new or (old.device == new.device and old.equal(new))
    return type(old) is type(new) and np.array_equal(old, new)
