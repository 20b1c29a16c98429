"""Turn collectives that do not match, which hang or kill a job, into an error on every rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradguard._torch.dispatch import TorchDispatchMode


class OutOfStep(InterruptedError):
    """The ranks were about to make different collectives."""


class Lockstep(TorchDispatchMode):
    """Before each collective the ranks compare its name and shapes. Once they differ, no more are made."""

    def __init__(self, gather: Callable[[Any], list[Any]]) -> None:
        super().__init__()
        self._gather = gather
        self.is_broken = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            shapes = [tuple(operand.shape) for operand in tree_leaves(args) if isinstance(operand, Tensor)]
            own = (str(op), shapes)
            self.is_broken = self.is_broken or any(other != own for other in self._gather(own))
            if self.is_broken:
                raise OutOfStep
        return op(*args, **(kwargs or {}))
