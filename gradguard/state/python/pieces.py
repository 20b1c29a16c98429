"""The kinds of Python state. A piece is one object, or one name in it, as it was at some moment."""

from __future__ import annotations

import gc
import itertools
import operator
import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from queue import Queue
from types import GeneratorType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gradguard import _torch
from gradguard.state.python.code import is_local
from gradguard.state.random_streams import state_of
from gradguard.tensors import flattened, is_dense, kept

_REQUIRES_GRAD = operator.attrgetter("requires_grad")

MISSING: Any = object()
"""The value of a name that is not set."""


class Place(NamedTuple):
    """How the step reaches an object. A new object that takes over its role has the same place."""

    parent: Place | None
    name: str | None
    """None for any item of a container."""
    is_on_module: bool

    def lineage(self) -> Iterator[Place]:
        """This place, and those on the way to it."""
        place: Place | None = self
        while place is not None:
            yield place
            place = place.parent

    def __str__(self) -> str:
        if self.name is None:
            return f"{self.parent}[...]"
        return f"{self.parent or ''}.{self.name}".lstrip(".")


class Piece:
    """A subclass says how to read its value, and how to put that back."""

    __slots__ = ("owner", "place", "value")

    def __init__(self, owner: Any, place: Place) -> None:
        self.owner = owner
        self.place = place
        self.value = self._read()

    @property
    def key(self) -> Hashable:
        """Equal for two pieces of the same state."""
        return id(self.owner)

    def again(self) -> Self:
        """The same state as it is now."""
        return type(self)(self.owner, self.place)

    def again_if_changed(self) -> Self:
        """The same, but it may wait for the device to spare a copy."""
        return self.again()

    def changes_until(self, later: Self) -> Iterator[Change]:
        if later is not self and self._differs_from(later):
            yield Change(self, later)

    def can_undo(self, change: Change) -> bool:
        """Whether `restore` takes back this change, which another piece of the same state may have seen."""
        return True

    def restore(self) -> None:
        raise NotImplementedError

    def _read(self) -> Any:
        raise NotImplementedError

    def _differs_from(self, later: Self) -> bool:
        return not _are_same(self.value, later.value)


class Change(NamedTuple):
    before: Piece
    after: Piece

    @property
    def only_appends(self) -> bool:
        old, new = self.before.value, self.after.value
        return (
            isinstance(self.before, Contents | Tail)
            and type(self.before.owner) is list
            and _are_same(old, new[: len(old)])
        )


class Item(Piece):
    """One entry of a dict, such as a global variable or an attribute."""

    __slots__ = ("name",)

    def __init__(self, owner: Any, place: Place, name: Any) -> None:
        self.name = name
        super().__init__(owner, place)

    @property
    def key(self) -> Hashable:
        return id(self.owner), self.name

    def again(self) -> Self:
        return type(self)(self.owner, self.place, self.name)

    def holding(self, value: Any) -> Self:
        self.value = value
        return self

    def restore(self) -> None:
        if self.value is not MISSING:
            self.owner[self.name] = self.value
        elif self.name in self.owner:
            del self.owner[self.name]

    def _read(self) -> Any:
        return dict.get(self.owner, self.name, MISSING)

    def _differs_from(self, later: Self) -> bool:
        return not _is_same(self.value, later.value)


class Attribute(Item):
    """One that no dict holds: a closure's cell, a slot, or an attribute of a class."""

    __slots__ = ()

    def restore(self) -> None:
        if self.value is not MISSING:
            setattr(self.owner, self.name, self.value)
        elif self._read() is not MISSING:
            delattr(self.owner, self.name)

    def _read(self) -> Any:
        try:
            return getattr(self.owner, self.name)
        except (AttributeError, ValueError):  # the latter for an empty cell
            return MISSING


class Table(Piece):
    """A dict, or an object's attributes. Each entry changes by itself, so that undoing one leaves the others."""

    __slots__ = ("ignored",)

    def __init__(self, owner: Any, place: Place, ignored: frozenset[str] = frozenset(), value: Any = None) -> None:
        self.owner = owner
        self.place = place
        self.ignored = ignored
        self.value = self._read() if value is None else value

    def again(self) -> Self:
        return type(self)(self.owner, self.place, self.ignored)

    def changes_until(self, later: Self) -> Iterator[Change]:
        old, new = self.value, later.value
        if _are_same(old, new) and _are_same(old.values(), new.values()):
            return
        for name in (old | new).keys() - self.ignored:
            before, after = old.get(name, MISSING), new.get(name, MISSING)
            if not _is_same(before, after):
                place = Place(self.place, name if isinstance(name, str) else None, self.place.is_on_module)
                item = Item(self.owner, place, name)
                yield Change(item.holding(before), item.again().holding(after))
        if not isinstance(self, Attributes) and [*old] != [*new][: len(old)]:
            yield Change(_Order(self.owner, self.place).holding(old), _Order(self.owner, self.place).holding(new))

    def _read(self) -> Any:
        return dict(self.owner)


class Attributes(Table):
    """An object's `__dict__`, whose order means nothing."""

    __slots__ = ()


class SomeAttributes(Attributes):
    """Only those of the given names, where the others are a library's."""

    __slots__ = ("names",)

    def __init__(self, owner: Any, place: Place, names: frozenset[str]) -> None:
        self.names = names
        super().__init__(owner, place)

    def again(self) -> Self:
        return type(self)(self.owner, self.place, self.names)

    def can_undo(self, change: Change) -> bool:
        return change.before.place.name in self.names

    def _read(self) -> Any:
        return {name: value for name, value in self.owner.items() if name in self.names}


class _Order(Piece):
    """The order of a dict's keys, which decides what a cache evicts next."""

    __slots__ = ()

    def holding(self, names: Iterable[Any]) -> Self:
        self.value = [*names]
        return self

    def restore(self) -> None:
        for name in self.value:
            if name in self.owner:
                self.owner[name] = self.owner.pop(name)

    def _read(self) -> Any:
        return [*self.owner]


class Contents(Piece):
    """A list, a deque or a set."""

    __slots__ = ()

    def restore(self) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(self.value)

    def _read(self) -> Any:
        return [*self.owner]


class Tail(Piece):
    """The end of a long list. Most only grow, and copying one whole on each step would make an epoch quadratic."""

    __slots__ = ("start",)

    def __init__(self, owner: list[Any], place: Place, start: int | None = None) -> None:
        self.start = len(owner) - 1 if start is None else start
        super().__init__(owner, place)

    def again(self) -> Self:
        return type(self)(self.owner, self.place, self.start)

    def can_undo(self, change: Change) -> bool:
        if isinstance(change.before, Tail):
            return _are_same(self.value, change.after.value[: len(self.value)])
        return _are_same(change.before.value[: self.start], change.after.value[: self.start])

    def restore(self) -> None:
        self.owner[self.start :] = self.value

    def _read(self) -> Any:
        return self.owner[self.start :]


class TensorCopy(Piece):
    __slots__ = ("_memory",)

    def again_if_changed(self) -> Self:
        return self.again() if self._differs_from_tensor(self.owner, self.owner) else self

    def restore(self) -> None:
        # Through `.data`, so that a graph that saved the tensor stays valid.
        self.owner.data = self._memory
        self._memory.copy_(self.value)

    def _read(self) -> Any:
        self._memory = self.owner.data  # which the step may swap for memory that is not ours to write to
        return kept(self._memory)

    def _differs_from(self, later: Self) -> bool:
        return self._differs_from_tensor(later._memory, later.value)

    def _differs_from_tensor(self, memory: Tensor, new: Tensor) -> bool:
        old = self.value
        if (old.shape, old.dtype) != (new.shape, new.dtype) or self._memory.data_ptr() != memory.data_ptr():
            return True
        new = new.to(old.device)
        return not (old.equal(new) or ((old == new) | ((old != old) & (new != new))).all())


class SparseCopy(Piece):
    __slots__ = ("_copy",)

    @torch.no_grad()
    def restore(self) -> None:
        self.owner.copy_(self._copy)

    def _read(self) -> Any:
        self._copy = self.owner.detach().clone()
        return [_torch.version(self.owner)]


class Trainable(Piece):
    """Which of a list of weights are frozen."""

    __slots__ = ()

    def restore(self) -> None:
        for weight, flag in zip(self.owner, self.value, strict=True):
            weight.requires_grad = flag

    def _read(self) -> Any:
        return [*map(_REQUIRES_GRAD, self.owner)]


class ArrayCopy(Piece):
    __slots__ = ()

    def restore(self) -> None:
        self.owner[...] = self.value

    def _read(self) -> Any:
        return self.owner.copy()

    def _differs_from(self, later: Self) -> bool:
        return bool(self.value.tobytes() != later.value.tobytes())


class FrameCopy(Piece):
    """A `DataFrame` or a `Series` of pandas."""

    __slots__ = ()

    def restore(self) -> None:
        self.owner.__setstate__(self.value.copy().__getstate__())  # the one public way to change its rows in place

    def _read(self) -> Any:
        return self.owner.copy()

    def _differs_from(self, later: Self) -> bool:
        return not self.value.equals(later.value)


class PackedCopy(Piece):
    """An `array.array` or a `bytearray`."""

    __slots__ = ()

    def restore(self) -> None:
        self.owner[:] = self.value

    def _read(self) -> Any:
        return self.owner[:]

    def _differs_from(self, later: Self) -> bool:
        return bytes(self.value) != bytes(later.value)


_Access = tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]
STREAMS: dict[type, _Access] = {
    torch.Generator: (state_of, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        operator.attrgetter("bit_generator.state"),
        lambda stream, state: setattr(stream.bit_generator, "state", state),
    ),
}


class Stream(Piece):
    """A random generator of the user's own."""

    __slots__ = ()

    def restore(self) -> None:
        STREAMS[type(self.owner)][1](self.owner, self.value)

    def _read(self) -> Any:
        return STREAMS[type(self.owner)][0](self.owner)

    def _differs_from(self, later: Self) -> bool:
        return not all(map(np.array_equal, flattened(self.value), flattened(later.value)))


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
        return [len(owner)] if isinstance(owner, set) else [len(owner), next(reversed(owner), None)]


class Hooks(Piece):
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
        return [each for each in vars(iterator).values() if type(each) is int]
    if hasattr(iterator, "__length_hint__"):
        return [operator.length_hint(iterator)]
    # One that is written in C and wraps others, as `cycle` and `zip` do.
    parts = (each for part in gc.get_referents(iterator) for each in (part if type(part) is tuple else [part]))
    return [mark for each in parts if isinstance(each, Iterator) for mark in _position_of(each)]


def _is_same(old: Any, new: Any) -> bool:
    """A new float or tensor counts as a write even if it is equal, since the next one may not be."""
    return old is new or (type(old) is type(new) and type(old) in (int, str) and old == new)


def _are_same(old: Any, new: Any) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_is_same, old, new)))
