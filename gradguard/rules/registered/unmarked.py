"""Try the user's own code without leaving a mark."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage, nn

from gradguard import _torch
from gradguard.state.module_tree import preserved
from gradguard.state.replaying import replaying
from gradguard.tensors import flattened, is_dense


@contextmanager
def unmarked(model: nn.Module) -> Iterator[None]:
    """Put back the model's state and any tensor that was there before. Code that would add to a `.grad` raises."""
    writes = _Writes()
    with replaying(), preserved(model), _torch.accumulation_refused():
        try:
            with writes:
                yield
        finally:
            writes.undo()


class _Writes(_torch.TorchDispatchMode):
    """Keeps a copy of each tensor that is about to be edited, unless the trial itself has made it."""

    def __init__(self) -> None:
        super().__init__()
        self._own: WeakSet[UntypedStorage] = WeakSet()
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        targets = [*filter(is_dense, flattened(_torch.mutated_arguments(op, args, kwargs)))]
        for target in targets:
            if target.untyped_storage() not in self._own:
                self._overwritten.append((target, target.clone()))
        result = op(*args, **kwargs)
        if not (targets or op.is_view):
            self._own.update(output.untyped_storage() for output in flattened(result) if is_dense(output))
        return result

    def undo(self) -> None:
        for target, before in reversed(self._overwritten):
            target.data.copy_(before)
