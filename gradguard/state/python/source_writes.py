"""Notice a write that torch does not see, to an array or a library's table of which the step's start has no copy.

Those have no version, and a replay that writes the same values again changes nothing. So a replay's own lines are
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
from typing import Any, NamedTuple, TypeGuard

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


class _Use(NamedTuple):
    """Of an expression's value, on some line."""

    expression: ast.expr
    is_a_write: bool


class SourceWrites:
    def __init__(self, uncopied: list[tuple[Any, Place]], stores: list[tuple[Any, Place]], code: UserCode) -> None:
        """`stores` can never be copied, as a file's cannot. One that is only written is a log, and does not count."""
        self._memories = [(each, place) for each, place in uncopied if _is_on_the_host(each)]
        self._tables = {id(each): place for each, place in uncopied if not isinstance(each, Memory)}
        self._stores = {id(each): place for each, place in stores}
        self._code = code
        self._written: dict[Place, None] = {}
        self._uses_of_stores: set[tuple[Place, bool]] = set()

    def found(self) -> list[Place]:
        uses = self._uses_of_stores
        return [*self._written, *(place for place, is_a_write in uses if is_a_write and (place, False) in uses)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a replay's pass. A debugger's own trace is put aside for that long."""
        earlier = sys.gettrace()
        if self._memories or self._tables or self._stores:
            sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if self._code.is_running(frame) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """On return every line counts: the first pass may have made a write needless, as by filling in the NaNs."""
        by_line = _uses_in(frame.f_code.co_filename)
        lines = {line for _, _, line in frame.f_code.co_lines()} if event == "return" else {frame.f_lineno}
        with _torch.without_function_modes():
            for use in (each for line in lines for each in by_line.get(line, ()) if each.is_a_write or self._stores):
                for value in self._values_of(use.expression, frame):
                    self._note(value, use)
        return self._on_line

    def _note(self, value: Any, use: _Use) -> None:
        if id(value) in self._stores:
            self._uses_of_stores.add((self._stores[id(value)], use.is_a_write))
        elif use.is_a_write and id(value) in self._tables:
            self._written[self._tables[id(value)]] = None
        elif use.is_a_write and _is_on_the_host(value):
            is_an_array = isinstance(value, np.ndarray) or _makes_an_array(use.expression)
            for each, place in self._memories:
                # Torch's own writes to a tensor are seen as they are made.
                if (is_an_array or isinstance(each, np.ndarray)) and _overlap(value, each):
                    self._written[place] = None

    def _values_of(self, node: ast.expr, frame: FrameType) -> list[Any]:
        """What it may be, or be a part of, as far as that runs no code."""
        match node:
            case ast.Name(id=name):
                return [frame.f_locals.get(name, frame.f_globals.get(name))]
            case ast.Attribute(value=owner, attr=name):
                return [self._attribute_of(each, name) for each in self._values_of(owner, frame)]
            case ast.Subscript(value=owner):
                return [item for each in self._values_of(owner, frame) for item in _items_of(each)]
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _SHARING_METHODS:
                return self._values_of(owner, frame)
            case ast.Call(func=ast.Attribute(attr=name), args=[first, *_]) if name in _SHARING_FUNCTIONS:
                return self._values_of(first, frame)
        return []

    def _attribute_of(self, owner: Any, name: str) -> Any:
        is_an_accessor = id(owner) in self._tables or id(owner) in self._stores  # such as `loc`
        if is_an_accessor or (name in _SHARING_ATTRIBUTES and _is_on_the_host(owner)):
            return owner
        return inspect.getattr_static(owner, name, None)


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
def _uses_in(file: str) -> dict[int | None, list[_Use]]:
    """By line: what may be written to, and what an item is read from."""
    nodes = [*ast.walk(tree_of("".join(linecache.getlines(file))))]
    targets = [target for node in nodes for target in _targets_of(node)]
    on_the_way = {part for target in targets for part in ast.walk(target)}
    sources = [each.value for each in nodes if _reads_an_item(each) and each not in on_the_way]
    sources += [each.target for each in nodes if isinstance(each, ast.AugAssign)]
    uses = defaultdict[int | None, list[_Use]](list)
    for use in (*(_Use(each, True) for each in targets), *(_Use(each, False) for each in sources)):
        uses[use.expression.lineno].append(use)
    return uses


def _reads_an_item(node: ast.AST) -> TypeGuard[ast.Subscript]:
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)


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


def _items_of(owner: Any) -> Iterable[Any]:
    if issubclass(type(owner), dict):
        return dict.values(owner)
    return owner if type(owner) in (list, tuple) else [owner]
