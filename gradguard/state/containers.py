"""What the containers of a batch hold, and how to make another like them. Every walk of a batch goes by this.

A container has two faces. `named_children` shows it as the user's code reads it, which gives the paths in reports.
A `Layout` shows it as it is stored, which is what it takes to rebuild it. They differ for a mapping that wraps a dict,
such as `BatchEncoding`: that is read by key, and stored in an attribute.
"""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

OPAQUE = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, nn.Module, Iterator)
"""No walk looks into these."""
MAX_DEPTH = 8
"""Nor into anything that lies this deep, which also ends reference cycles."""

Visit = Callable[[Any], Any]


def named_children(container: Any) -> Iterable[tuple[str, Any]]:
    """Each child, after the text that leads to it, such as `['image']`, `[0]` or `.labels`."""
    if isinstance(container, Mapping):  # lazily, since a mapping may load an item only when it is read
        return ((f"[{key!r}]", child) for key, child in container.items())
    if isinstance(container, list | tuple):
        fields = [f".{name}" for name in getattr(container, "_fields", ())]
        return zip(fields or map("[{}]".format, range(len(container))), container, strict=True)
    return ((f".{name}", child) for name, child in attributes_of(container).items())


def attributes_of(value: Any) -> dict[str, Any]:
    """A dataclass's fields, or any other object's `__dict__`."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


class Layout:
    """How one kind of container stores its children."""

    def children(self, container: Any) -> dict[Any, Any]:
        """By key, position or attribute name."""
        raise NotImplementedError

    def with_children(self, container: Any, children: dict[Any, Any]) -> Any:
        """A new container like this one, with these in place of its `children`."""
        duplicate = copy.copy(container)
        for key, child in children.items():
            duplicate[key] = child
        return duplicate

    def copied(self, container: Any, copy_child: Visit, share: Visit) -> Any:
        """A copy that holds what `copy_child` makes of each child. What is not safe to copy is shown to `share`.

        Any batch may be copied on a healthy step, so this is more careful with unknown types than `with_children`.
        """
        raise NotImplementedError


class _DictLayout(Layout):
    """Dicts and their subclasses, such as `OrderedDict`."""

    def children(self, container: dict[Any, Any]) -> dict[Any, Any]:
        return container

    def copied(self, container: Any, copy_child: Visit, share: Visit) -> Any:
        duplicate = copy.copy(container)
        for key, child in container.items():
            duplicate[key] = copy_child(child)
        return duplicate


class _ListLayout(Layout):
    """Lists and their subclasses."""

    def children(self, container: Any) -> dict[Any, Any]:
        return dict(enumerate(container))

    def copied(self, container: Any, copy_child: Visit, share: Visit) -> Any:
        duplicate = copy.copy(container)
        duplicate[:] = map(copy_child, container)
        return duplicate


class _TupleLayout(Layout):
    """Tuples, named or not. They cannot be assigned to, so a new one is constructed."""

    def children(self, container: Any) -> dict[Any, Any]:
        return dict(enumerate(container))

    def with_children(self, container: Any, children: dict[Any, Any]) -> Any:
        make = getattr(container, "_make", type(container))
        return make(children.values())

    def copied(self, container: Any, copy_child: Visit, share: Visit) -> Any:
        if hasattr(container, "_make"):
            return container._make(map(copy_child, container))
        share(container)  # a subclass that is no named tuple may have any constructor
        return container


class _AttributeLayout(Layout):
    """Dataclasses, plain objects, and mappings that are no dicts."""

    def children(self, container: Any) -> dict[Any, Any]:
        return attributes_of(container)

    def with_children(self, container: Any, children: dict[Any, Any]) -> Any:
        duplicate = copy.copy(container)
        for name, child in children.items():
            object.__setattr__(duplicate, name, child)  # even on a frozen dataclass
        return duplicate

    def copied(self, container: Any, copy_child: Visit, share: Visit) -> Any:
        # Through its attributes, a mapping that wraps a dict gets its own, which `copy` alone would share.
        duplicate = copy.copy(container)
        for name, child in attributes_of(container).items():
            if isinstance(child, Tensor | list | tuple | MutableMapping) or dataclasses.is_dataclass(child):
                object.__setattr__(duplicate, name, copy_child(child))
            else:
                share(child)
        return duplicate


_DICT = _DictLayout()
_LIST = _ListLayout()
_TUPLE = _TupleLayout()
ATTRIBUTES = _AttributeLayout()
"""Any object has this layout, a tokenizer or a file too, so a walk first asks whether it holds data."""


def layout_of(container: Any) -> Layout:
    if isinstance(container, tuple):
        return _TUPLE
    if isinstance(container, dict):
        return _DICT
    if isinstance(container, list):
        return _LIST
    return ATTRIBUTES
