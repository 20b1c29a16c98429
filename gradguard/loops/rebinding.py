"""Run a closure with other values in some of the variables that it reads."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache, partial
from types import CodeType
from typing import Any

from gradguard import _torch
from gradguard.state.batches import Variables, named_tensors
from gradguard.state.step_record import BatchIsFixed

_READS = frozenset({"LOAD_DEREF", "LOAD_GLOBAL"})
_WRITES = frozenset({"STORE_DEREF", "STORE_GLOBAL", "DELETE_DEREF", "DELETE_GLOBAL"})
_WRITTEN = "the closure writes to `{}`, so the guard cannot run it on a changed copy"


def rebound(closure: Callable[[], Any], variables: Variables, changed: Variables) -> Callable[[], Any]:
    """A function that calls the closure with `changed` in place of `variables`. Either may raise `BatchIsFixed`.

    The variables are changed in place for the call, so that a helper which shares them sees the same batch.
    """
    call = closure if isinstance(closure, partial) else partial(closure)
    bound = inspect.signature(call.func).bind_partial(*call.args, **call.keywords)
    bound.apply_defaults()
    function = inspect.unwrap(call.func)
    code = getattr(function, "__code__", None)
    new = {name: value for name, value in changed.items() if value is not variables[name]}
    if code and (clashes := sorted(_assigned_in(code).keys() & new.keys())):
        raise BatchIsFixed(_WRITTEN.format(clashes[0]))
    bound.arguments.update({name: new[name] for name in new if bound.arguments.get(name) is variables[name]})
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)) if code else {}
    global_variables = getattr(function, "__globals__", {})

    def run() -> Any:
        before = {name: _contents_of(value) for name, value in new.items()}
        with ExitStack() as stack:
            for name, value in new.items():
                if name in cells:
                    _assign(stack, partial(setattr, cells[name], "cell_contents"), value, variables[name])
                elif global_variables.get(name) is variables[name]:
                    _assign(stack, partial(global_variables.__setitem__, name), value, variables[name])
            result = call.func(*bound.args, **bound.kwargs)
        for name, value in new.items():
            if _contents_of(value) != before[name]:  # what it wrote went to the copy, where nobody will read it
                raise BatchIsFixed(_WRITTEN.format(name))
        return result

    return run


def outputs_of(function: Any) -> set[str]:
    """The outer variables that it sets before it reads them, which are no part of its batch."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {name for name, comes_first in _assigned_in(code).items() if comes_first} if code else set()


def _assign(stack: ExitStack, put: Callable[[Any], None], value: Any, afterwards: Any) -> None:
    """Set a variable by means of `put`, until `stack` is closed."""
    put(value)
    stack.callback(put, afterwards)


def _contents_of(value: Any) -> list[Any]:
    """A stamp that changes when an item of this value is replaced, or one of its tensors is edited."""
    items: Iterable[Any] = ()
    if isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, list):
        items = value
    versions = ((id(tensor), _torch.version(tensor)) for _, tensor in named_tensors(value))
    return [*map(id, items), *versions]


@lru_cache(maxsize=64)
def _assigned_in(code: CodeType) -> dict[str, bool]:
    """The outer variables that it sets, and for each whether that is its first use."""
    uses = [
        (instruction.argval, instruction.opname in _WRITES)
        for instruction in _instructions(code)
        if instruction.opname in _READS | _WRITES
    ]
    first_uses = dict(reversed(uses))
    return {name: first_uses[name] for name, writes in uses if writes and name not in code.co_cellvars}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of this code, and then those of the functions that it defines."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
