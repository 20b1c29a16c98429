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
from gradguard.state.batches import Variables, named_tensors
from gradguard.state.snapshots import Snapshot, save_buffers
from gradguard.state.weights import parameters_of
from gradguard.state.window import ModelState, Rerun, Window
from gradguard.step import Step

_NO_CLOSURE = "`step()` had no closure, so there was nothing to replay; `step(closure)` diagnoses and repairs"
_GRADIENTS_LOST = "the closure added to earlier gradients, where before it had cleared them, so no copy was kept"


class ClosureLoop:
    """`wrapper` is the optimizer that the scaler knows."""

    def __init__(self, wrapper: Optimizer, inner: Optimizer, model: nn.Module, scaler: GradScaler | None) -> None:
        self._wrapper, self._inner, self._model, self._scaler = wrapper, inner, model, scaler
        self.gradients_cleared = False
        """Set by `zero_grad`."""
        self._buffers, self._buffers_are_current = save_buffers(model), False
        self._closure: Callable[[], Any] | None = None
        self._obstacle: str | None = None
        self._calls = 0

    @functools.cached_property
    def _state(self) -> ModelState:
        return ModelState(self._model)  # not before the first step: Fabric moves the model in `setup`

    def obstacle(self) -> str | None:
        return self._obstacle

    def batches(self) -> list[Any]:
        return [_captured(self._closure)] if self._closure else []

    def recipe(self) -> dict[str, Any] | None:
        return {"loop": "closure"} if self._closure else None

    def optimizers(self) -> list[Optimizer]:
        return [self._inner]

    def companions(self) -> list[Any]:
        return []

    def start_step(self, guard: Guard, closure: Callable[[], Any] | None) -> Window:
        self._closure, self._obstacle, self._calls = closure, None if closure else _NO_CLOSURE, 0
        if closure is not None:
            return guard.new_window(self._state)
        # The forward pass is over, so a skip goes back to the buffers as the step before left them.
        start = self._buffers
        if not self._buffers_are_current:  # a checkpoint may have been loaded since, which must not be undone
            start = Snapshot(each for each in start.buffers if not all_finite([each.current]))
        return guard.new_window(self._state, start=start)

    def check(self, guard: Guard, window: Window, number: int, results: list[Any]) -> None:
        """Call the closure, if there is one, and have the guard check it. The result that counts ends up last."""
        self._calls += 1
        window = window if self._calls == 1 else Window(self._state)
        parameters = parameters_of(self._inner)
        step = Step(number, window, self._wrapper, parameters, self, window.start, self._scaler)
        replayed = [] if self._closure is None else self._run(guard, step, self._closure, results)
        if guard.check(step):
            results.append(replayed[-1])

    def _run(self, guard: Guard, step: Step, closure: Callable[[], Any], results: list[Any]) -> list[Any]:
        """Returns a list that collects the results of any replays."""
        parameters, returned = step.parameters, []
        # Gradients from outside the closure may be part of the step. A closure that cleared them last time will again.
        keeps_copy = not self.gradients_cleared
        had_gradients = any(parameter.grad is not None for parameter in parameters)
        earlier = [_copied(parameter.grad) for parameter in parameters] if keeps_copy else [None] * len(parameters)

        def call() -> Any:
            self.gradients_cleared = False
            with torch.enable_grad():
                returned.append(closure())
            return returned[-1]

        def prepare(sync: bool) -> Rerun:
            for parameter, gradient in zip(parameters, earlier, strict=True):
                parameter.grad = _copied(gradient)
            return Rerun(call, list(named_tensors(_captured(closure))))

        try:
            results.append(guard.run(step.window, call, prepare, parameters))
        except Exception as error:
            if not guard.absorbs(error, step):
                raise
            results.append(torch.tensor(torch.nan))
        step.window.close(results[-1], more_follow=False)
        self._obstacle = _GRADIENTS_LOST if had_gradients and not keeps_copy and not self.gradients_cleared else None
        return returned

    def end_step(self) -> None:
        self._buffers_are_current = self._closure is None
        if self._closure is None:
            self._buffers = save_buffers(self._model)
        self._closure = None

    def distrust_saved_buffers(self) -> None:
        self._buffers_are_current = False


def _copied(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.detach().clone()


def _captured(closure: Any) -> Variables:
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
    return Variables({name: value for name, value in variables.items() if _is_data(value)})


def _is_data(value: Any) -> bool:
    if isinstance(value, Tensor | Mapping | list | tuple) or dataclasses.is_dataclass(value):
        return not any(tensor.requires_grad for _, tensor in named_tensors(value))
    return isinstance(value, int | float | str)
