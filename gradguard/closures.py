"""Record a plain loop's step, with or without a closure, for the guard."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard.guard import Guard
from gradguard.ops import all_finite
from gradguard.state.batches import named_tensors
from gradguard.state.snapshots import Snapshot, save_model
from gradguard.state.weights import parameters_of
from gradguard.state.window import ModelState, Rerun, Window
from gradguard.step import Step

_NO_CLOSURE = "`step()` had no closure, so there was nothing to replay; `step(closure)` diagnoses and repairs"
_GRADIENTS_LOST = "the closure added to earlier gradients, where before it had cleared them, so no copy was kept"


class ClosureRecorder:
    def __init__(self, guard: Guard, optimizer: Optimizer, model: nn.Module, scaler: GradScaler | None) -> None:
        self._guard, self._optimizer, self._model, self._scaler = guard, optimizer, model, scaler
        self.gradients_cleared = False
        """Set by `zero_grad`."""
        self._buffers, self._buffers_are_current = self._saved_buffers(), False

    @functools.cached_property
    def _state(self) -> ModelState:
        return ModelState(self._model)  # not before the first step: Fabric moves the model in `setup`

    def run(self, closure: Callable[[], Any], number: int) -> tuple[Step, list[Any]]:
        """Call the closure. Returns the step, and a list that collects this result and those of any replays."""
        parameters, results = parameters_of(self._optimizer), []
        # Gradients from outside the closure may be part of the step. A closure that cleared them last time will again.
        keeps_copy = not self.gradients_cleared
        had_gradients = any(parameter.grad is not None for parameter in parameters)
        earlier = [_copied(parameter.grad) if keeps_copy else None for parameter in parameters]

        @torch.enable_grad()
        def call() -> Any:
            self.gradients_cleared = False
            results.append(closure())
            return results[-1]

        def prepare() -> Rerun:
            for parameter, gradient in zip(parameters, earlier, strict=True):
                parameter.grad = _copied(gradient)
            return Rerun(call, _captured(closure))

        window = Window(self._state)
        window.run(lambda: self._guard.run(call, self._model, parameters), prepare, more_follow=False)
        lost = had_gradients and not keeps_copy and not self.gradients_cleared
        obstacle = _GRADIENTS_LOST if lost else None
        return Step(number, window, parameters, self._scaler, lambda: obstacle, lambda: _captured(closure)), results

    def step_without_closure(self, number: int) -> Step:
        """The forward pass is over, so a skip goes back to the buffers as the step before left them."""
        start = self._buffers
        if not self._buffers_are_current:  # a checkpoint may have been loaded since, which must not be undone
            start = Snapshot(each for each in start.buffers if not all_finite([each.current]))
        window = Window(self._state, start)
        return Step(number, window, parameters_of(self._optimizer), self._scaler, lambda: _NO_CLOSURE)

    def end_step(self, had_closure: bool) -> None:
        self._buffers_are_current = not had_closure
        if not had_closure:
            self._buffers = self._saved_buffers()

    def distrust_saved_buffers(self) -> None:
        self._buffers_are_current = False

    def _saved_buffers(self) -> Snapshot:
        return Snapshot(Snapshot(save_model(self._model)).buffers)


def _copied(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.detach().clone()


def _captured(closure: Any) -> list[tuple[str, Tensor]]:
    """A closure has no batch argument, so its inputs are named after the variables that it reads."""
    variables: dict[str, Any] = {}
    arguments, keywords = (), {}
    if isinstance(closure, functools.partial):
        closure, arguments, keywords = closure.func, closure.args, closure.keywords
    try:
        bound = inspect.signature(closure).bind_partial(*arguments, **keywords)
        bound.apply_defaults()
        variables |= bound.arguments
        captured = inspect.getclosurevars(inspect.unwrap(closure))
        variables |= {**captured.nonlocals, **captured.globals}
    except (TypeError, ValueError):  # not a Python function; the ops can still be named
        pass
    return [
        (path, tensor)
        for name, value in variables.items()
        if isinstance(value, Tensor | Mapping | list | tuple) or dataclasses.is_dataclass(value)
        for path, tensor in named_tensors(value, name)
        if not tensor.requires_grad
    ]
