"""See every op of a pass, those that the interceptor passes over included: `item`, `bool` and `backward`."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradguard import _torch
from gradguard.diagnosis.ledger import Ledger
from gradguard.diagnosis.operations import Operation, operation_of
from gradguard.repair.context import Pass
from gradguard.rules.empty.flow import Flow
from gradguard.rules.empty.means import FollowedMean
from gradguard.tensors import floats_in

_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_METADATA = frozenset({"shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "grad", "grad_fn"})


@lru_cache(maxsize=4096)
def _operation_to_follow(function: Any) -> Operation | None:
    """None for a call that reads only metadata. `autograd.grad` is followed, though it has an attribute's name."""
    op = operation_of(function)
    return None if op.name in _METADATA and function not in _BACKWARD_PASSES else op


class Watch(TorchFunctionMode):
    """Shows each op to the `Ledger`, which keeps the terms of sums, and to the `Flow`, which follows the means.

    It runs outside the interceptor, so a rule's hooks come between its look at an op's operands and at its result.
    """

    def __init__(self, run: Pass, judge: Callable[[list[Tensor]], None]) -> None:
        """`judge` gets the roots of each backward pass that follows a mean over nothing."""
        super().__init__()
        self._run = run
        self._judge = judge
        self.ledger = Ledger()
        self.flow = Flow()
        self.found: tuple[FollowedMean, Tensor] | None = None
        """Set during an op that is such a mean, with its result."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or (op := _operation_to_follow(function)) is None:
            return function(*args, **kwargs)
        # Inside an `autograd.Function` only a copy is followed, as DDP makes of the loss.
        if not (self._run.interceptor.is_listening() or op.name == "clone") or self._run.interceptor.recomputing:
            return function(*args, **kwargs)
        if function in _BACKWARD_PASSES:
            return self._backward(function, args, kwargs) if self.flow.means else function(*args, **kwargs)

        step = self._contained(self.ledger.before, op, args, kwargs)
        finish = self._contained(self.flow.prepare, op, args, kwargs) if self.flow.means else None
        result = function(*args, **kwargs)
        self._contained(self.ledger.after, op, args, kwargs, step, result)
        if finish and (followed := self._contained(finish, result)) is not None:
            result = followed
        if self.found:
            found = self.found
            self.found = None
            self._contained(self.flow.start, *found)
        return result

    def _backward(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Judge the means, run the backward pass, and then put the zeros in place."""
        with self._run.interceptor.paused():
            self._contained(self._judge, floats_in(args[0]))
        result = function(*args, **kwargs)
        self._contained(self.flow.count_as_zero)  # not before, so that a backward formula which reads one gets NaN
        return result

    def _contained(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do some of the rule's own work, unseen by function modes. An error goes to the report, and gives None."""
        try:
            with _torch.without_function_modes():
                return work(*args)
        except Exception as error:
            self._run.report.errors.append(repr(error))
            return None
