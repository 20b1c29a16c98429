"""The pieces of Python state that show a change, and cannot make up for it in a replay."""

from __future__ import annotations

import gc
import itertools
import operator
from collections.abc import Iterator
from queue import Queue
from types import GeneratorType
from typing import Any, Self

from torch import Tensor

from gradguard import _torch
from gradguard.state.python.code import is_local
from gradguard.state.python.pieces import Change, Piece
from gradguard.tensors import is_dense


class Stamp(Piece):
    """Shows that something changed, and cannot put it back: a large tensor or container, an iterator or a queue."""

    __slots__ = ()

    def can_undo(self, change: Change) -> bool:
        return False

    def restore(self) -> None:
        return

    def _read(self) -> Any:
        owner = self.owner
        if isinstance(owner, Tensor):
            return [_torch.version(owner), is_dense(owner) and owner.data_ptr()]
        if isinstance(owner, Queue):  # how many items have been taken, since a thread may be filling it
            with owner.mutex:
                return [owner.unfinished_tasks - len(owner.queue)]
        if isinstance(owner, Iterator):
            return _position_of(owner)
        if isinstance(owner, set):
            return [len(owner)]
        return [len(owner), next(reversed(owner), None)]  # a full deque or cache changes at the same length


class UserHooks(Piece):
    """The user's own in a table of torch's hooks. Only what a replay has added is ever taken out."""

    __slots__ = ()

    def can_undo(self, change: Change) -> bool:
        return False

    def restore(self) -> None:
        for name in self._read() - self.value:
            del self.owner[name]

    def _read(self) -> Any:
        functions = {name: getattr(hook, "func", hook) for name, hook in self.owner.items()}
        return {name for name, function in functions.items() if is_local(getattr(function, "__module__", "builtins"))}

    def _differs_from(self, later: Self) -> bool:
        return len(self.value) != len(later.value)


def _position_of(iterator: Any) -> list[Any]:
    """Whatever shows from outside how far an iterator has come."""
    if isinstance(iterator, GeneratorType):
        variables = iterator.gi_frame.f_locals.values() if iterator.gi_frame else ()
        return [*variables, *_position_of(iterator.gi_yieldfrom)]
    if isinstance(iterator, itertools.count):
        return [repr(iterator)]
    if hasattr(iterator, "__dict__"):
        return [value for value in vars(iterator).values() if type(value) is int]
    if hasattr(iterator, "__length_hint__"):
        return [operator.length_hint(iterator)]
    # One that is written in C and wraps others, as `cycle` and `zip` do.
    marks = []
    for referent in gc.get_referents(iterator):
        parts = referent if type(referent) is tuple else [referent]
        for part in parts:
            if isinstance(part, Iterator):
                marks += _position_of(part)
    return marks
