"""Notice a write through NumPy to memory of which the step's start has no copy.

An array has no version, and a replay that writes the same values again changes nothing. So a replay's own lines are
watched: the source says which of them write, and their variables say where.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from gradguard import _torch
from gradguard.state.python.code import UserCode
from gradguard.state.python.pieces import Place
from gradguard.syntax import tree_of
from gradguard.tensors import is_dense

_EDIT_THEIR_FIRST_ARGUMENT = frozenset(
    {"copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal", "at", "shuffle"}
)
_EDITING_METHODS = frozenset({"fill", "put", "sort", "partition"})
_SHARING_METHODS = frozenset({"numpy", "cpu", "detach", "view", "reshape", "ravel"})
_SHARING_ATTRIBUTES = frozenset({"data", "flat", "T"})
_SHARING_FUNCTIONS = frozenset({"asarray", "from_numpy", "as_tensor"})

Memory = np.ndarray | Tensor


class ArrayWrites:
    def __init__(self, uncopied: Iterable[tuple[Memory, Place]], code: UserCode) -> None:
        self._uncopied = [(each, place) for each, place in uncopied if _is_on_the_host(each)]
        self._code = code
        self.found: list[Place] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a replay's pass. A debugger's own trace is put aside for that long."""
        earlier = sys.gettrace()
        if self._uncopied:
            sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if self._code.is_running(frame) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """On return every line counts: the first pass may have made a write needless, as by filling in the NaNs."""
        by_line = _targets_in(frame.f_code.co_filename)
        lines = {line for _, _, line in frame.f_code.co_lines()} if event == "return" else {frame.f_lineno}
        with _torch.without_function_modes():
            for target in (each for line in lines for each in by_line.get(line, ())):
                for value in filter(_is_on_the_host, _values_of(target, frame)):
                    self._note(value, isinstance(value, np.ndarray) or _makes_an_array(target))
        return self._on_line

    def _note(self, written: Memory, is_an_array: bool) -> None:
        """Torch's own writes to a tensor are seen as they are made."""
        for each, place in self._uncopied:
            if (is_an_array or isinstance(each, np.ndarray)) and place not in self.found and _overlap(written, each):
                self.found.append(place)


def _is_on_the_host(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) or (issubclass(type(value), Tensor) and is_dense(value) and value.is_cpu)


def _overlap(first: Memory, second: Memory) -> bool:
    (start, end), (other_start, other_end) = _span_of(first), _span_of(second)
    return start < other_end and other_start < end


def _span_of(value: Memory) -> tuple[int, int]:
    """The addresses of all the memory that it is a view of."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | Tensor):
        value = value.base
    if isinstance(value, np.ndarray):
        return value.ctypes.data, value.ctypes.data + value.nbytes
    storage = value.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@lru_cache(maxsize=64)
def _targets_in(file: str) -> dict[int | None, list[ast.expr]]:
    """By line, the expressions whose values it may write to."""
    targets = defaultdict[int | None, list[ast.expr]](list)
    for node in ast.walk(tree_of("".join(linecache.getlines(file)))):
        for target in _targets_of(node):
            targets[target.lineno].append(target)
    return targets


def _targets_of(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Subscript(value=target, ctx=ast.Store()) | ast.AugAssign(target=target):
            return [target]
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args, keywords=keywords):
            makes_no_copy = name == "nan_to_num" and any(each.arg == "copy" for each in keywords)
            found = [each.value for each in keywords if each.arg == "out"]
            found += args[:1] if name in _EDIT_THEIR_FIRST_ARGUMENT or makes_no_copy else []
            return found + [owner] * (name in _EDITING_METHODS)
    return []


def _makes_an_array(node: ast.expr) -> bool:
    return any(isinstance(each, ast.Attribute) and each.attr in ("numpy", "asarray") for each in ast.walk(node))


def _values_of(node: ast.expr, frame: FrameType) -> list[Any]:
    """What it may be, or share its memory with, as far as that runs no code."""
    match node:
        case ast.Name(id=name):
            return [frame.f_locals.get(name, frame.f_globals.get(name))]
        case ast.Attribute(value=owner, attr=name):
            return [_attribute_of(each, name) for each in _values_of(owner, frame)]
        case ast.Subscript(value=owner):
            return [item for each in _values_of(owner, frame) for item in _items_of(each)]
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _SHARING_METHODS:
            return _values_of(owner, frame)
        case ast.Call(func=ast.Attribute(attr=name), args=[first, *_]) if name in _SHARING_FUNCTIONS:
            return _values_of(first, frame)
    return []


def _attribute_of(owner: Any, name: str) -> Any:
    return (
        owner if name in _SHARING_ATTRIBUTES and _is_on_the_host(owner) else inspect.getattr_static(owner, name, None)
    )


def _items_of(owner: Any) -> Iterable[Any]:
    if issubclass(type(owner), dict):
        return dict.values(owner)
    return owner if type(owner) in (list, tuple) else [owner]
