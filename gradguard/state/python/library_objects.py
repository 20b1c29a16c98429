"""Tell a library's object that is only data, such as a meter or a cache, from one that stands for something else.

A file, a socket, a thread or a native simulator would not go back with the attributes of the object that holds it.
"""

from __future__ import annotations

import sys
from collections import deque
from enum import Enum
from functools import lru_cache
from itertools import islice
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.quasirandom import SobolEngine

from gradguard.state.python.code import is_a_frameworks, package_of
from gradguard.state.python.pieces import STREAMS

ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device, torch.Size, object})
_LEAVES = (Tensor, nn.Module, np.ndarray, np.generic, np.dtype, Enum, type, FunctionType, BuiltinFunctionType, *STREAMS)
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
        if kind in ATOMS or issubclass(kind, _LEAVES) or id(value) in found:
            continue
        found[id(value)] = value
        if issubclass(kind, dict | list | tuple | deque | set | frozenset):
            pending += islice(dict.values(value) if issubclass(kind, dict) else value, _MOST_ITEMS)
        elif is_all_attributes(kind) and len(found) < _MOST_OBJECTS:
            pending += vars(value).values()
        else:
            return {}
    return found


@lru_cache(maxsize=1024)
def is_all_attributes(kind: Any) -> bool:
    """Whether an instance is no more than its `__dict__`. Python's and a framework's objects are theirs to manage."""
    is_a_frameworks_own = kind is not SobolEngine and any(is_a_frameworks(each.__module__) for each in kind.__mro__)
    is_managed = is_a_frameworks_own or package_of(kind.__module__) in sys.stdlib_module_names
    return bool(kind.__dictoffset__) and kind.__basicsize__ <= _Plain.__basicsize__ and not is_managed
