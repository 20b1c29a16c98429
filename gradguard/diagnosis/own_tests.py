"""Tell from a step's code whether it can test a value for NaN. One that cannot has not given up because of one."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from gradguard.state.python.code import UserCode

_WORDS = ("isnan", "isinf", "finite", "isposinf", "isneginf")


def may_test_for_nan(model: nn.Module, roots: Iterable[Any], code: UserCode) -> bool:
    """Looks through the user's own functions that the model's classes and the roots lead to."""
    pending, seen = [*model.modules(), *roots], dict[int, Any]()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType) and code.defines(value) and _tests_for_nan(value.__code__):
            return True
        pending += _leads_of(value, code)
    return False


def _leads_of(value: Any, code: UserCode) -> Iterator[Any]:
    if isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType | type):
        yield from code.named_by(value)
        for cell in getattr(value, "__closure__", None) or ():
            with suppress(ValueError):  # it is empty
                yield cell.cell_contents
    elif code.defines(type(value)):
        yield type(value)
        yield from filter(callable, getattr(value, "__dict__", {}).values())


@lru_cache(maxsize=4096)
def _tests_for_nan(code: CodeType) -> bool:
    """By name, or by comparing a variable with itself."""
    if any(word in name for name in code.co_names for word in _WORDS):
        return True
    for (first, second), (_, third) in pairwise(pairwise(dis.get_instructions(code))):
        names = second.argval if isinstance(second.argval, tuple) else (first.argval, second.argval)
        ends_in_a_variable = second.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST"))
        if third.opname == "COMPARE_OP" and ends_in_a_variable and names[0] == names[-1]:
            return True
    return any(_tests_for_nan(each) for each in code.co_consts if isinstance(each, CodeType))
