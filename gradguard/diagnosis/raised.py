"""Tell an exception that a NaN caused from every other."""

from __future__ import annotations

import dis
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis.invocation import Invocation
from gradguard.ops import all_finite
from gradguard.tensors import is_dense_float, mapped

_VALIDATION = "torch.distributions.distribution"


def may_come_from_a_nan(error: BaseException) -> bool:
    """Whether torch raised this, and not a `raise` or `assert` of the user's."""
    if not isinstance(error, ValueError | RuntimeError) or isinstance(error, torch.OutOfMemoryError):
        return False
    last = _innermost(error)
    if last is None or _module_of(last).partition(".")[0] == "torch":
        return last is not None
    return not _is_deliberate(last)


def may_be_an_own_check(error: BaseException) -> bool:
    """Whether a `raise` or `assert` made it. A missing key or a lack of memory is not worth a replay."""
    last = _innermost(error)
    return last is not None and _is_deliberate(last) and not isinstance(error, torch.OutOfMemoryError | MemoryError)


def kind_of(error: BaseException) -> tuple[object, ...]:
    """A key that is the same for each time that one line raises one type of error."""
    last = _innermost(error)
    return type(error), last and (last.tb_frame.f_code.co_filename, last.tb_lineno)


def _is_deliberate(entry: TracebackType) -> bool:
    """Whether a `raise` or `assert` statement has raised here, and not a call or an operator."""
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def value_refused_by_validation(error: BaseException) -> Tensor | None:
    """The argument that `torch.distributions` checked, if it is not finite."""
    last = _innermost(error)
    value = last.tb_frame.f_locals.get("value") if last and _module_of(last) == _VALIDATION else None
    return value if is_dense_float(value) and not all_finite([value]) else None


@torch.no_grad()
def runs_on_finite_operands(invocation: Invocation) -> bool:
    """Whether a call that raised would not have without its NaNs, as a wrong shape would."""
    if not invocation.bad_inputs:
        return False
    bad = {id(operand.tensor) for operand in invocation.bad_inputs}

    def made_finite(value: Any, square: bool) -> Any:
        """A finite copy of an argument. With `square`, a bad square matrix becomes the identity."""
        if id(value) not in bad:
            return value.clone() if isinstance(value, Tensor) else value
        if square and value.dim() > 1 and value.shape[-1] == value.shape[-2]:  # a factorization needs full rank
            return torch.eye(value.shape[-1], dtype=value.dtype, device=value.device).expand_as(value).clone()
        return torch.where(value.isfinite(), value, 0.5)

    for square in (False, True):
        with suppress(Exception):
            args, kwargs = mapped(partial(made_finite, square=square), (invocation.args, invocation.kwargs))
            invocation.function(*args, **kwargs)
            return True
    return False


def _innermost(error: BaseException) -> TracebackType | None:
    """The traceback's entry for the frame that has raised."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def _module_of(entry: TracebackType) -> str:
    return entry.tb_frame.f_globals.get("__name__") or ""
