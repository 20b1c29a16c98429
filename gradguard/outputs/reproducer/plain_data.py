"""Batches as containers, primitives and tensors, which `torch.load(weights_only=True)` opens without running code."""

from __future__ import annotations

import dataclasses
import enum
import os
import sys
from collections import UserDict
from collections.abc import Mapping
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradguard.outputs.reproducer.credentials import is_a_secret

_MAX_DEPTH = 12
_PRIMITIVES = (type(None), bool, int, float, str, bytes)
_LEFT_OUT = ("left out",)
_HOLDERS_OF_DATA = {"argparse", "collections", "fractions", "types", "uuid"}
"""The standard library's modules whose classes a batch or a setting may have."""


def encode(value: Any) -> Any:
    """A primitive or a tensor as it is; anything else as a tuple that starts with its kind."""
    return _encode(value, None, 0)


def encode_setting(name: str, value: Any) -> Any:
    """Like `encode`, but each credential is left out, however deep it lies, and is decoded as None."""
    return _encode(value, name, 0)


def _encode(value: Any, setting: str | None, depth: int) -> Any:
    """Encode a value and its parts. `setting` is the nearest name above it, or None in a batch."""

    def part(item: Any, name: Any = None) -> Any:
        names_a_setting = setting is not None and isinstance(name, str)
        return _encode(item, name if names_a_setting else setting, depth + 1)

    if setting is not None and is_a_secret(setting, value):
        return _LEFT_OUT
    if type(value) in _PRIMITIVES or isinstance(value, torch.dtype):
        return value
    if isinstance(value, Tensor):
        return compact(value)
    if depth == _MAX_DEPTH or isinstance(value, nn.Module) or callable(value):
        return _LEFT_OUT
    if isinstance(value, np.ndarray | np.generic):
        return _encode_array(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    class_path = (type(value).__module__, type(value).__qualname__)
    if isinstance(value, enum.Enum):
        return "enum", class_path, value.name
    if isinstance(value, list | tuple):
        fields = list(getattr(value, "_fields", ()))
        items = [part(item, name) for item, name in zip_longest(value, fields)]
        container = "list" if isinstance(value, list) else "tuple"
        return container, class_path, items, fields
    attributes = {name: part(item, name) for name, item in _attributes_of(value).items()}
    if isinstance(value, Mapping):
        items = [(_encode(key, None, depth + 1), part(item, key)) for key, item in value.items()]
        return "mapping", class_path, items, attributes
    return "object", class_path, attributes


def compact(tensor: Tensor) -> Tensor:
    """A detached tensor that has no more storage than it needs. A slice of a data set would be saved with all of it."""
    if tensor.layout is not torch.strided:
        return tensor.detach()
    tensor = tensor.detach().as_subclass(Tensor)
    is_slice = tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.clone() if is_slice else tensor


def _encode_array(value: np.ndarray | np.generic) -> Any:
    """A NumPy array or scalar as a tensor of its bytes, since `weights_only` opens none of NumPy's types."""
    if value.dtype.hasobject:
        return _LEFT_OUT
    content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
    return "array", value.dtype.str, list(value.shape), content, isinstance(value, np.generic)


def _attributes_of(value: Any) -> dict[str, Any]:
    """An object's own attributes, with a dataclass's fields, which may be in slots."""
    names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    attributes = {name: getattr(value, name, None) for name in names} | dict(getattr(value, "__dict__", {}))
    if isinstance(value, UserDict):
        del attributes["data"]  # its items are stored as any mapping's are
    return attributes


def decode(plain: Any) -> Any:
    """Rebuild what `encode` was given.

    This imports nothing and calls no constructor. A class that is not loaded gives way to a dict, tuple or namespace.
    """
    if not isinstance(plain, tuple):
        return plain
    kind, *parts = plain
    if kind == "array":
        return _decode_array(*parts)
    if plain == _LEFT_OUT:
        return None
    cls = _loaded_class(*parts[0])
    if kind == "enum":
        return cls[parts[1]] if cls and issubclass(cls, enum.Enum) else parts[1]
    if kind == "mapping":
        return _decode_mapping(cls, {decode(key): decode(item) for key, item in parts[1]}, parts[2])
    if kind == "object":
        return _decode_object(cls, parts[1])
    items = [decode(item) for item in parts[1]]
    is_named_tuple = kind == "tuple" and parts[2]
    if is_named_tuple and cls and issubclass(cls, tuple):
        return tuple.__new__(cls, items)
    return items if kind == "list" else tuple(items)


def _decode_array(dtype: str, shape: list[int], content: Tensor, is_scalar: bool) -> Any:
    array = np.frombuffer(content.cpu().numpy().tobytes(), np.dtype(dtype)).reshape(shape).copy()
    return array[()] if is_scalar else array


def _decode_object(cls: Any, attributes: dict[str, Any]) -> Any:
    """An object of its own class if that can be made without running any of its code, or else a namespace."""
    is_plain = cls and cls.__new__ is object.__new__
    empty = object.__new__(cls) if is_plain else SimpleNamespace()
    return _with_attributes(empty, attributes)


def _decode_mapping(cls: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """A mapping of its own class if that is a `UserDict` or a custom subclass of dict, or else a dict."""
    if cls is not None and issubclass(cls, UserDict):
        mapping = object.__new__(cls)
        vars(mapping)["data"] = items
        return _with_attributes(mapping, attributes)
    if cls is not None and issubclass(cls, dict) and cls.__module__ not in ("builtins", "collections"):
        mapping = dict.__new__(cls)
        for key, item in items.items():
            mapping[key] = item
        return _with_attributes(mapping, attributes)
    return items


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    """Decode the attributes and set them, past any `__setattr__` of the class, such as a frozen dataclass has."""
    for name, item in attributes.items():
        if not name.startswith("__"):
            object.__setattr__(value, name, decode(item))
    return value


def _loaded_class(module: str, name: str) -> Any:
    """The class of that name if its module is already imported, or else None.

    It is also None for one that a crafted file could have act on its attributes: by being called, or when it is
    collected.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if found else None  # not `getattr`, which could import or run something
    if not isinstance(found, type) or any(vars(base).keys() & {"__call__", "__del__"} for base in found.__mro__):
        return None
    is_a_tool = module.partition(".")[0] in sys.stdlib_module_names - _HOLDERS_OF_DATA
    return None if is_a_tool else found
