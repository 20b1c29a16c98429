"""Find the modules' plain attributes that a mean was written to, and test whether steps depend on them.

A list of losses for the log may take the 0. A moving average that scales the loss may not: later steps would read it.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gradguard.rules.empty.flow import Flow
from gradguard.rules.empty.marks import ModuleAttribute
from gradguard.rules.empty.means import Reading
from gradguard.tensors import is_dense_float

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_DEPTH = 3  # containers may hold themselves


def holders_in(model: nn.Module, flow: Flow) -> list[ModuleAttribute]:
    """The attributes that hold something made from a followed mean."""
    return [
        ModuleAttribute(path, name)
        for path, module in model.named_modules()
        for name in vars(module).keys() - _OF_EVERY_MODULE
        if _holds_a_mean(vars(module)[name], flow, _DEPTH)
    ]


def _holds_a_mean(value: Any, flow: Flow, depth: int) -> bool:
    if isinstance(value, float):
        return isinstance(value, Reading) or math.isnan(value)  # `float(mean)` gives a plain NaN
    if isinstance(value, Tensor):
        return bool(flow.dependence_of(value).means)
    if not depth or not isinstance(value, dict | list | tuple | deque):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(_holds_a_mean(item, flow, depth - 1) for item in items)


@contextmanager
def disturbed(model: nn.Module, attributes: Iterable[ModuleAttribute]) -> Iterator[None]:
    """Give each attribute a copy with other numbers in it, for one pass."""
    originals = []
    try:
        for attribute in attributes:
            namespace = vars(model.get_submodule(attribute.module))
            if attribute.name in namespace:
                originals.append((namespace, attribute.name, namespace[attribute.name]))
                namespace[attribute.name] = _with_other_numbers(namespace[attribute.name], _DEPTH)
        yield
    finally:
        for namespace, name, value in originals:
            namespace[name] = value


def _with_other_numbers(value: Any, depth: int) -> Any:
    """A copy with each float changed. Positive numbers stay positive, since a log may take their logarithm."""
    if isinstance(value, float):
        return 2 * value + 1
    if is_dense_float(value):
        return 2 * value.detach() + 1
    if depth and type(value) is tuple:
        return tuple(_with_other_numbers(item, depth - 1) for item in value)
    if not depth or not isinstance(value, dict | list | deque):
        return value
    changed = copy.copy(value)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        changed[key] = _with_other_numbers(item, depth - 1)
    return changed
