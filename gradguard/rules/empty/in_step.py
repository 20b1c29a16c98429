"""Keep the ranks in step through a trial in which a 0 may send one of them down a branch of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradguard import _torch
from gradguard._torch import Lockstep, OutOfStep

_BACKWARD = "backward"


@contextmanager
def in_step(gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """A context in which every rank raises `OutOfStep`, in place of collectives that do not match."""
    lockstep = Lockstep(gather)
    with lockstep, _MeetingBeforeBackward(lockstep, gather):
        yield


class _MeetingBeforeBackward(TorchFunctionMode):
    """Lets no rank start a backward pass alone, since DDP does not recover from an error within its reduction."""

    def __init__(self, lockstep: Lockstep, gather: Callable[[Any], list[Any]]) -> None:
        super().__init__()
        self._lockstep = lockstep
        self._gather = gather

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.backward or function is torch.autograd.backward:
            self._meet()
        return function(*args, **(kwargs or {}))

    def _meet(self) -> None:
        if not self._lockstep.is_broken:
            with _torch.without_dispatch_modes():  # this answers the question that `Lockstep` asks on another rank
                self._lockstep.is_broken = any(answer != _BACKWARD for answer in self._gather(_BACKWARD))
        if self._lockstep.is_broken:
            raise OutOfStep
