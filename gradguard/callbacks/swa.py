"""The adapter to the last epoch of `StochasticWeightAveraging`, which only gathers batch norm statistics.

Lightning runs that epoch as one accumulation window with no backward pass. Here each batch is a step of its own, or
one bad batch would undo them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradguard.callbacks.arguments import Arguments
from gradguard.callbacks.automatic import AutomaticLoop, _Closure


class SwaLoop(AutomaticLoop):
    """An `AutomaticLoop` that also guards the epoch of statistics, in which no optimizer steps."""

    @property
    def _gathers_statistics(self) -> bool:
        return self._loop._skip_backward

    def recipe(self) -> dict[str, Any] | None:
        return None if self._gathers_statistics else super().recipe()

    def withhold(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if self._gathers_statistics:
            self._withdrawn = self._logged.names()
        else:
            super().withhold(optimizer, parameters)

    def _optimizer_step(self, plain: Callable[..., None], index: int, closure: _Closure) -> None:
        if self._gathers_statistics:
            plain(index, closure)
        else:
            super()._optimizer_step(plain, index, closure)

    def _make_closure(self, plain: Callable[..., Any], kwargs: Arguments, optimizer: Optimizer, index: int) -> Any:
        closure = super()._make_closure(plain, kwargs, optimizer, index)
        return _Gathering(closure, super()._optimizer_step) if self._gathers_statistics else closure


class _Gathering:
    """The closure of a batch that only gathers statistics, which is a step of its own."""

    def __init__(self, closure: _Closure, take: Callable[..., None]) -> None:
        self._closure = closure
        self._take = take
        self.consume_result = closure.consume_result
        closure.more_follow = False

    def __call__(self) -> Any:
        return self._closure.boundary.cross(self._step, self._closure)

    def _step(self, run: Callable[[], Any]) -> Any:
        # Lightning ends the epoch with a step on the gradients that the epoch before has left.
        gradients = [(parameter, parameter.grad) for parameter in self._closure.step.parameters]
        try:
            self._take(lambda *_: run(), 0, self._closure)
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient
        return self._closure.counted._result.loss
