"""Tell a library's object that is only data, such as a meter or a cache, from one that stands for something else.

A file, a socket, a thread or a native simulator would not go back with the attributes of the object that holds it.
"""

from __future__ import annotations

import struct
import sys
from collections import deque
from enum import Enum
from functools import lru_cache
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.quasirandom import SobolEngine

from gradguard.state.python.code import is_a_frameworks, package_of
from gradguard.state.python.copies import STREAMS

ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device, torch.Size, object})
"""The types whose values cannot change and lead to nothing else."""
_LEAVES = (Tensor, nn.Module, np.ndarray, np.generic, np.dtype, Enum, type, FunctionType, BuiltinFunctionType, *STREAMS)
_POINTER = struct.calcsize("P")
_MOST_OBJECTS = 2000
_MOST_ITEMS = 64
"""The rest of a longer container is taken to be like these."""


class _Plain:
    """Any class whose instances are larger keeps state outside their `__dict__`."""


def data_objects_in(root: Any) -> dict[int, Any]:
    """The objects that make up this one, by `id`. Empty unless all of it is data."""
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        kind: Any = type(value)
        if kind in ATOMS or issubclass(kind, _LEAVES) or is_a_frame(kind) or id(value) in found:
            continue
        found[id(value)] = value
        if issubclass(kind, dict | list | tuple | deque | set | frozenset):
            pending += islice(dict.values(value) if issubclass(kind, dict) else value, _MOST_ITEMS)
        elif kind is MethodType:
            pending.append(value.__self__)
        elif is_all_attributes(kind) and len(found) < _MOST_OBJECTS:
            pending += getattr(value, "__dict__", {}).values()
            pending += (getattr(value, name, None) for name in slots_of(kind))
        else:
            return {}
    return found


@lru_cache(maxsize=1024)
def is_all_attributes(kind: Any) -> bool:
    """Whether an instance is no more than its attributes. Python's and a framework's objects are theirs to manage."""
    is_a_frameworks_own = kind is not SobolEngine and any(is_a_frameworks(base.__module__) for base in kind.__mro__)
    is_managed = is_a_frameworks_own or package_of(kind.__module__) in sys.stdlib_module_names
    slots = len(slots_of(kind))
    has_native_state = kind.__basicsize__ - slots * _POINTER > _Plain.__basicsize__
    return bool(kind.__dictoffset__ or slots) and not (has_native_state or is_managed)


@lru_cache(maxsize=1024)
def slots_of(kind: Any) -> list[str]:
    """The names of its slots.

    It gives none for a frozen dataclass, or any class that has its own say in how they are set.
    """
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    is_plain = kind.__setattr__ is object.__setattr__
    return [name for name, member in members if is_plain and type(member) is MemberDescriptorType]


def is_a_frame(kind: Any) -> bool:
    """Whether it is a `DataFrame` or a `Series`, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return issubclass(kind, (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))
