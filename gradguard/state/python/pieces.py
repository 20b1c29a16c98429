"""The pieces that Python state is saved in. A piece is one object, or one name in it, as it was at some moment.

Here are those for names and containers, which hold references. `copies` and `stamps` have the other kinds.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple, Self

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
    """Some state as it was when this was made. A subclass says how to read its value, and how to put that back."""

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
        """What differs in a later piece of the same state."""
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
    """The same state at two moments. Restoring `before` undoes the change, and restoring `after` repeats it."""

    before: Piece
    after: Piece

    @property
    def only_appends(self) -> bool:
        """Whether a list has kept all that it held."""
        old = self.before.value
        new = self.after.value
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
        """Give it a value that was read at another moment."""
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


class AttributeItem(Item):
    """An item that no dict holds: a closure's cell, a slot, or an attribute of a class."""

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
        old = self.value
        new = later.value
        if _are_same(old, new) and _are_same(old.values(), new.values()):
            return
        for name in (old | new).keys() - self.ignored:
            before = old.get(name, MISSING)
            after = new.get(name, MISSING)
            if not _is_same(before, after):
                place = Place(self.place, name if isinstance(name, str) else None, self.place.is_on_module)
                item = Item(self.owner, place, name)
                yield Change(item.holding(before), item.again().holding(after))
        if not isinstance(self, Attributes) and [*old] != [*new][: len(old)]:  # not just keys added at the end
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


def _is_same(old: Any, new: Any) -> bool:
    """Whether a value counts as unchanged.

    A new float or tensor counts as a write even if it is equal, since the next one may not be.
    """
    return old is new or (type(old) is type(new) and type(old) in (int, str) and old == new)


def _are_same(old: Any, new: Any) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_is_same, old, new)))
