"""The user's own functions that a step may call, found without running it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from gradguard.state.python.code import UserCode


def functions_behind(starts: Iterable[Any], code: UserCode) -> Iterator[FunctionType]:
    """The user's functions that these objects lead to, by methods, callable attributes and what each function names."""
    pending = [*starts]
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType) and code.defines(value):
            yield value
        pending += _leads_of(value, code)


def bodies_behind(starts: Iterable[Any], code: UserCode) -> Iterator[CodeType]:
    """The code of those functions, and of the ones that are defined inside them."""
    return (body for function in functions_behind(starts, code) for body in with_inner_code(function.__code__))


def words_in(body: CodeType) -> set[str]:
    """What it may use as a global, an attribute or a key."""
    return {word for word in (*body.co_names, *body.co_consts) if isinstance(word, str)}


def _leads_of(value: Any, code: UserCode) -> Iterator[Any]:
    """What may lead from this value to more of the user's code."""
    if isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, type):
        yield from code.named_by(value)
    elif isinstance(value, FunctionType):
        yield from code.named_by(value)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield cell.cell_contents
    elif code.defines(type(value)):
        yield type(value)
        yield from filter(callable, getattr(value, "__dict__", {}).values())


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)
