"""Notice a write that torch does not see, to an array, a table or an object of which the step's start has no copy.

Those have no version, and a replay that writes the same values again changes nothing. So a replay's own lines are
watched: the source says which of them write, and their variables say where.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FrameType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from gradguard import _torch
from gradguard.state.python.finder import Finder
from gradguard.state.python.library_objects import ATOMS
from gradguard.state.python.pieces import Place
from gradguard.state.python.record import PythonRecord
from gradguard.state.python.snapshot import PythonState
from gradguard.state.python.source_uses import Act, SourceUse, uses_in
from gradguard.state.python.threads import parts_of
from gradguard.tensors import is_dense

_SHARING_METHODS = frozenset({"numpy", "cpu", "detach", "view", "reshape", "ravel"})
_SHARING_ATTRIBUTES = frozenset({"data", "flat", "T"})
_SHARING_FUNCTIONS = frozenset({"asarray", "from_numpy", "as_tensor"})

_COMPUTED = object()
"""Stands for the value of a property, such as `self.trainer`, which it would take code to find."""

Memory = np.ndarray | Tensor


class _Within(NamedTuple):
    """Stands for any item of a long container, and for any part of such an item."""

    place: Place


class SourceWrites:
    """Traces the user's lines during replays, for writes to what the step's start has no copy of."""

    def __init__(self, now: PythonState, record: PythonRecord, finder: Finder) -> None:
        """`now` is a thorough snapshot. A store that is only written is a log, and does not count."""
        uncopied = now.uncopied_containers()
        stores = now.stores
        unsearched = now.unsearched
        if now.arrays or finder.surroundings.may_write_unseen:
            uncopied += ((value, place) for value, place in now.memories() if not record.has_a_copy_of(value))
        self._record = record
        self._memories = [(value, place) for value, place in uncopied if _is_on_the_host(value)]
        self._tables = {id(value): place for value, place in uncopied if not isinstance(value, Memory)}
        self._stores = {id(value): place for value, place in stores}
        self._unsearched = {id(value): (value, place) for value, place in unsearched}
        self._shared = [(parts_of(value, finder.code), place) for value, place in now.shared]
        self._by_name = defaultdict[str | None, list[Any]](list)
        for value, place in (*uncopied, *stores, *unsearched, *now.shared):
            self._by_name[place.name].append(value)
        self._code = finder.code
        self._written: dict[Place, None] = {}
        self._uses_of_stores: set[tuple[Place, Act]] = set()

    def found(self) -> list[Place]:
        """Where the replays wrote. A store counts only if they also read it."""
        uses = self._uses_of_stores
        stores = [place for place, act in uses if act is Act.WRITES and (place, Act.READS) in uses]
        return [*self._written, *stores]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Trace a replay's pass. A debugger's own trace is put aside for that long."""
        earlier = sys.gettrace()
        if self._by_name:
            sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if self._code.is_running(frame) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Note the uses on the line that is about to run.

        On return every line counts: the first pass may have made a write needless, as by filling in the NaNs.
        """
        by_line = uses_in(frame.f_code.co_filename)
        lines = {line for _, _, line in frame.f_code.co_lines()} if event == "return" else {frame.f_lineno}
        with _torch.without_function_modes():
            uses = (use for line in lines for use in by_line.get(line, ()))
            for use in filter(self._may_matter, uses):
                for value in self._values_of(use.expression, frame):
                    self._note(value, use)
        return self._on_line

    def _may_matter(self, use: SourceUse) -> bool:
        """Whether anything is watched for this kind of use."""
        if use.act is Act.READS:
            return bool(self._stores)
        return use.act is Act.WRITES or bool(self._unsearched or self._shared)

    def _note(self, value: Any, use: SourceUse) -> None:
        """Record a use of this value, if it is or overlaps something that is watched."""
        if use.act is not Act.READS:
            for parts, place in self._shared:
                if id(value) in parts and not self._record.holds(value):
                    self._written[place] = None
        if id(value) in self._stores:
            self._uses_of_stores.add((self._stores[id(value)], use.act))
        elif type(value) is _Within:
            if use.act is not Act.READS:
                self._written[Place(value.place, None, value.place.is_on_module)] = None
        elif use.act is Act.WRITES and id(value) in self._tables:
            self._written[self._tables[id(value)]] = None
        elif use.act is Act.WRITES and _is_on_the_host(value):
            is_an_array = isinstance(value, np.ndarray) or _makes_an_array(use.expression)
            for memory, place in self._memories:
                # Torch's own writes to a tensor are seen as they are made.
                if (is_an_array or isinstance(memory, np.ndarray)) and _overlap(value, memory):
                    self._written[place] = None

    def _values_of(self, node: ast.expr, frame: FrameType) -> list[Any]:
        """What an expression may be, or be a part of, as far as finding that out runs none of the user's code."""
        match node:
            case ast.Name(id=name):
                return [self._as_an_item(frame.f_locals.get(name, frame.f_globals.get(name)))]
            case ast.Attribute(value=owner, attr=name):
                return [value for base in self._values_of(owner, frame) for value in self._attribute_of(base, name)]
            case ast.Subscript(value=owner):
                return [item for base in self._values_of(owner, frame) for item in self._items_of(base)]
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _SHARING_METHODS:
                return self._values_of(owner, frame)
            case ast.Call(func=ast.Attribute(attr=name), args=[first, *_]) if name in _SHARING_FUNCTIONS:
                return self._values_of(first, frame)
        return []

    def _as_an_item(self, value: Any) -> Any:
        """A variable's value, or `_Within` if that is an item of a long container, as after `sample = samples[i]`."""
        if type(value) not in ATOMS:
            for items, place in self._unsearched_items:
                if id(value) in items and not self._record.holds(value):
                    return _Within(place)
        return value

    @cached_property
    def _unsearched_items(self) -> list[tuple[dict[int, Any], Place]]:
        """Each long container's items by `id`, with its place."""
        containers = self._unsearched.values()
        return [({id(item): item for item in _items_in(container)}, place) for container, place in containers]

    def _attribute_of(self, owner: Any, name: str) -> list[Any]:
        """What `owner.name` may be. After a property, that is anything watched that goes by this name."""
        if owner is _COMPUTED:
            return self._by_name.get(name, [owner])
        is_an_accessor = id(owner) in self._tables or id(owner) in self._stores  # such as `loc`
        if is_an_accessor or type(owner) is _Within or (name in _SHARING_ATTRIBUTES and _is_on_the_host(owner)):
            return [owner]
        return [_stored_attribute(owner, name)]

    def _items_of(self, owner: Any) -> Iterable[Any]:
        """What `owner[...]` may be. A slice of an array or a table stands for the whole."""
        if id(owner) in self._unsearched:
            return [_Within(self._unsearched[id(owner)][1])]
        return _items_in(owner) if issubclass(type(owner), dict) or type(owner) in (list, tuple) else [owner]


def _stored_attribute(owner: Any, name: str) -> Any:
    """An attribute's value, read with no property or `__getattr__` run."""
    if issubclass(type(owner), nn.Module) and name in _torch.own_children(owner):
        return _torch.own_children(owner)[name]
    value = inspect.getattr_static(owner, name, None)
    if type(value) is MemberDescriptorType:
        return getattr(owner, name, None)
    return _COMPUTED if type(value) is property else value


def _items_in(container: Any) -> Iterable[Any]:
    return dict.values(container) if issubclass(type(container), dict) else container


def _is_on_the_host(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) or (issubclass(type(value), Tensor) and is_dense(value) and value.is_cpu)


def _overlap(first: Memory, second: Memory) -> bool:
    start, end = _span_of(first)
    other_start, other_end = _span_of(second)
    return start < other_end and other_start < end


def _span_of(value: Memory) -> tuple[int, int]:
    """The addresses of all the memory that it is a view of."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | Tensor):
        value = value.base
    if isinstance(value, np.ndarray):
        return value.ctypes.data, value.ctypes.data + value.nbytes
    storage = value.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _makes_an_array(node: ast.expr) -> bool:
    """Whether the expression goes through NumPy, so that torch does not see a write to it."""
    return any(isinstance(part, ast.Attribute) and part.attr in ("numpy", "asarray") for part in ast.walk(node))
