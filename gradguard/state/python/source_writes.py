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
from gradguard.state.python.source_uses import Act, Use, uses_in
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
    def __init__(self, now: PythonState, record: PythonRecord, finder: Finder) -> None:
        """`now` is a thorough snapshot. A store that is only written is a log, and does not count."""
        uncopied, stores, unsearched = now.uncopied_containers(), now.stores, now.unsearched
        if now.arrays or finder.surroundings.may_write_unseen:
            uncopied += (each for each in now.memories() if not record.has_a_copy_of(each[0]))
        self._record = record
        self._memories = [(each, place) for each, place in uncopied if _is_on_the_host(each)]
        self._tables = {id(each): place for each, place in uncopied if not isinstance(each, Memory)}
        self._stores = {id(each): place for each, place in stores}
        self._unsearched = {id(each): (each, place) for each, place in unsearched}
        self._shared = [(parts_of(each, finder.code), place) for each, place in now.shared]
        self._by_name = defaultdict[str | None, list[Any]](list)
        for value, place in (*uncopied, *stores, *unsearched, *now.shared):
            self._by_name[place.name].append(value)
        self._code = finder.code
        self._written: dict[Place, None] = {}
        self._uses_of_stores: set[tuple[Place, Act]] = set()

    def found(self) -> list[Place]:
        uses = self._uses_of_stores
        return [*self._written, *(place for place, act in uses if act is Act.WRITES and (place, Act.READS) in uses)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a replay's pass. A debugger's own trace is put aside for that long."""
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
        """On return every line counts: the first pass may have made a write needless, as by filling in the NaNs."""
        by_line = uses_in(frame.f_code.co_filename)
        lines = {line for _, _, line in frame.f_code.co_lines()} if event == "return" else {frame.f_lineno}
        with _torch.without_function_modes():
            for use in filter(self._may_matter, (each for line in lines for each in by_line.get(line, ()))):
                for value in self._values_of(use.expression, frame):
                    self._note(value, use)
        return self._on_line

    def _may_matter(self, use: Use) -> bool:
        return use.act is Act.WRITES or bool(self._stores if use.act is Act.READS else self._unsearched or self._shared)

    def _note(self, value: Any, use: Use) -> None:
        for parts, place in self._shared if use.act is not Act.READS else ():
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
            for each, place in self._memories:
                # Torch's own writes to a tensor are seen as they are made.
                if (is_an_array or isinstance(each, np.ndarray)) and _overlap(value, each):
                    self._written[place] = None

    def _values_of(self, node: ast.expr, frame: FrameType) -> list[Any]:
        """What it may be, or be a part of, as far as that runs no code."""
        match node:
            case ast.Name(id=name):
                return [self._as_an_item(frame.f_locals.get(name, frame.f_globals.get(name)))]
            case ast.Attribute(value=owner, attr=name):
                return [value for each in self._values_of(owner, frame) for value in self._attribute_of(each, name)]
            case ast.Subscript(value=owner):
                return [item for each in self._values_of(owner, frame) for item in self._items_of(each)]
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _SHARING_METHODS:
                return self._values_of(owner, frame)
            case ast.Call(func=ast.Attribute(attr=name), args=[first, *_]) if name in _SHARING_FUNCTIONS:
                return self._values_of(first, frame)
        return []

    def _as_an_item(self, value: Any) -> Any:
        """For a variable that may hold one, as in `sample = self.samples[index]`."""
        if type(value) not in ATOMS:
            for items, place in self._unsearched_items:
                if id(value) in items and not self._record.holds(value):
                    return _Within(place)
        return value

    @cached_property
    def _unsearched_items(self) -> list[tuple[dict[int, Any], Place]]:
        return [({id(item): item for item in _items_in(each)}, place) for each, place in self._unsearched.values()]

    def _attribute_of(self, owner: Any, name: str) -> list[Any]:
        if owner is _COMPUTED:
            return self._by_name.get(name, [owner])
        is_an_accessor = id(owner) in self._tables or id(owner) in self._stores  # such as `loc`
        if is_an_accessor or type(owner) is _Within or (name in _SHARING_ATTRIBUTES and _is_on_the_host(owner)):
            return [owner]
        return [_stored_attribute(owner, name)]

    def _items_of(self, owner: Any) -> Iterable[Any]:
        if id(owner) in self._unsearched:
            return [_Within(self._unsearched[id(owner)][1])]
        return _items_in(owner) if issubclass(type(owner), dict) or type(owner) in (list, tuple) else [owner]


def _stored_attribute(owner: Any, name: str) -> Any:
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


def _makes_an_array(node: ast.expr) -> bool:
    return any(isinstance(each, ast.Attribute) and each.attr in ("numpy", "asarray") for each in ast.walk(node))
