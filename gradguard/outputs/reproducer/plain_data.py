"""Batches as containers, primitives and tensors, which `torch.load(weights_only=True)` opens without running code."""

from __future__ import annotations

import dataclasses
import enum
import os
import sys
from collections import UserDict
from collections.abc import Mapping
from functools import reduce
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
    """The same, with None in place of each credential, however deep it lies."""
    return _encode(value, name, 0)


def _encode(value: Any, setting: str | None, depth: int) -> Any:
    """`setting` is the nearest name above the value, or None in a batch."""

    def part(item: Any, name: Any = None) -> Any:
        return _encode(item, name if setting is not None and isinstance(name, str) else setting, depth + 1)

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
    kind = (type(value).__module__, type(value).__qualname__)
    if isinstance(value, enum.Enum):
        return "enum", kind, value.name
    if isinstance(value, list | tuple):
        fields = list(getattr(value, "_fields", ()))
        items = [part(item, name) for item, name in zip_longest(value, fields)]
        return "list" if isinstance(value, list) else "tuple", kind, items, fields
    attributes = {name: part(item, name) for name, item in _attributes_of(value).items()}
    if isinstance(value, Mapping):
        items = [(_encode(key, None, depth + 1), part(item, key)) for key, item in value.items()]
        return "mapping", kind, items, attributes
    return "object", kind, attributes


def compact(tensor: Tensor) -> Tensor:
    """A slice of a data set would be saved with all of it."""
    tensor = tensor.detach().as_subclass(Tensor) if tensor.layout is torch.strided else tensor.detach()
    is_slice = tensor.layout is torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.clone() if is_slice else tensor


def _encode_array(value: np.ndarray | np.generic) -> Any:
    if value.dtype.hasobject:
        return _LEFT_OUT
    content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
    return "array", value.dtype.str, list(value.shape), content, isinstance(value, np.generic)


def _attributes_of(value: Any) -> dict[str, Any]:
    names = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    attributes = {name: getattr(value, name, None) for name in names} | dict(getattr(value, "__dict__", {}))
    if isinstance(value, UserDict):
        del attributes["data"]
    return attributes


def decode(plain: Any) -> Any:
    """Imports nothing and calls no constructor. A class that is not loaded gives way to a dict, tuple or namespace."""
    if not isinstance(plain, tuple):
        return plain
    kind, *parts = plain
    if kind == "array":
        dtype, shape, content, is_scalar = parts
        array = np.frombuffer(content.cpu().numpy().tobytes(), np.dtype(dtype)).reshape(shape).copy()
        return array[()] if is_scalar else array
    if plain == _LEFT_OUT:
        return None
    cls = _loaded_class(*parts[0])
    if kind == "enum":
        return cls[parts[1]] if cls and issubclass(cls, enum.Enum) else parts[1]
    if kind == "mapping":
        return _decode_mapping(cls, {decode(key): decode(item) for key, item in parts[1]}, parts[2])
    if kind == "object":
        is_plain = cls is not None and cls.__new__ is object.__new__
        return _with_attributes(object.__new__(cls) if cls and is_plain else SimpleNamespace(), parts[1])
    items = [decode(item) for item in parts[1]]
    if kind == "tuple" and parts[2] and cls and issubclass(cls, tuple):
        return tuple.__new__(cls, items)
    return items if kind == "list" else tuple(items)


def _decode_mapping(cls: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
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
    for name, item in attributes.items():
        if not name.startswith("__"):
            object.__setattr__(value, name, decode(item))
    return value


def _loaded_class(module: str, name: str) -> Any:
    """Not one that a crafted file could have act on its attributes: by being called, or when it is collected."""
    found = reduce(
        lambda owner, part: vars(owner).get(part) if owner else None, name.split("."), sys.modules.get(module)
    )
    if not isinstance(found, type) or any(vars(each).keys() & {"__call__", "__del__"} for each in found.__mro__):
        return None
    is_a_tool = module.partition(".")[0] in sys.stdlib_module_names - _HOLDERS_OF_DATA
    return None if is_a_tool else found
