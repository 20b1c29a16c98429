"""Tell from a step's code whether it can test a value for NaN. One that cannot has not given up because of one."""

from __future__ import annotations

import dis
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import nn

from gradguard.state.python.code import UserCode
from gradguard.state.python.reach import bodies_behind

_WORDS = ("isnan", "isinf", "finite", "isposinf", "isneginf")


def may_test_for_nan(model: nn.Module, roots: Iterable[Any], code: UserCode) -> bool:
    """Whether any of the user's code behind the model and `roots` holds a test for NaN."""
    return any(map(_tests_for_nan, bodies_behind([*model.modules(), *roots], code)))


@lru_cache(maxsize=4096)
def _tests_for_nan(code: CodeType) -> bool:
    """Whether this code tests for NaN: by name, or by comparing a variable with itself."""
    if any(word in name for name in code.co_names for word in _WORDS):
        return True
    for (first, second), (_, third) in pairwise(pairwise(dis.get_instructions(code))):
        # From Python 3.13 on, one instruction may name both variables.
        names = second.argval if isinstance(second.argval, tuple) else (first.argval, second.argval)
        ends_in_a_variable = second.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST"))
        if third.opname == "COMPARE_OP" and ends_in_a_variable and names[0] == names[-1]:
            return True
    return False
