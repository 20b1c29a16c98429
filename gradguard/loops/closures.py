"""Record a step that has a closure, for the guard."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.core.guard import Guard
from gradguard.core.loop import Loop
from gradguard.core.step import Step
from gradguard.loops.peers import Peers, refuses_lone_step
from gradguard.loops.plain.loop import PlainLoop
from gradguard.loops.rebinding import outputs_of, rebound
from gradguard.records.reasons import Reason
from gradguard.state.batches import Variables, named_tensors
from gradguard.state.gradients import StartingGradients
from gradguard.state.step_record import ModelState, Rerun, Runner

_GRADIENTS_LOST = Reason(
    "gradients_lost", "the closure added to earlier gradients, where before it had cleared them, so no copy was kept"
)
_EARLIER_FAULT = Reason(
    "earlier_fault", "the gradients were not finite before the closure ran, and only the closure can be replayed"
)
_WAITS_FOR_OTHERS = Reason("waits_for_other_ranks", "the closure waits for other ranks, which would not join a replay")
_NO_GRADIENTS = StartingGradients([], copy=False)


class ClosureLoop(Loop):
    """`wrapper` is the optimizer that the scaler knows."""

    hands_over_closure = True

    def __init__(
        self,
        model: nn.Module,
        optimizers: Callable[[], list[Optimizer]],
        scaler: GradScaler | None = None,
        wrapper: Optimizer | None = None,
    ) -> None:
        self._model, self._optimizers, self.scaler, self._wrapper, self.number = model, optimizers, scaler, wrapper, 0
        self.gradients_cleared = False
        """Set by `zero_grad`."""
        self.result: Any = None
        """What the closure returned in the pass that counts."""
        self._closure: Callable[[], Any] | None = None
        self._arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self._earlier = _NO_GRADIENTS
        self._adds_to_earlier = False
        self._why_no_replay: Reason | None = None
        self._copies_earlier: bool | None = None  # unknown until a closure has met gradients, or cleared them

    @cached_property
    def state(self) -> ModelState:  # type: ignore[override]
        return ModelState(self._model)  # not before the first step: Fabric moves the model in `setup`

    def rerun(self, record: Any, sync: bool) -> Rerun:
        self._earlier.restore()
        closure, variables = self._closure, _captured(self._closure)
        assert closure is not None
        return Rerun(self._call, variables, lambda batch: partial(self._call, rebound(closure, variables, batch)))

    def optimizers(self) -> list[Optimizer]:
        return self._optimizers()

    def withhold(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        super().withhold(self._wrapper or optimizer, parameters)

    def why_no_replay(self) -> Reason | None:
        if self._why_no_replay is not None:
            return self._why_no_replay
        if self._adds_to_earlier and not self._earlier.is_copied:
            return _GRADIENTS_LOST
        return _EARLIER_FAULT if self._adds_to_earlier and not self._earlier.were_finite else None

    def batches(self) -> list[Any]:
        return [_captured(self._closure)] if self._closure else []

    def recipe(self) -> dict[str, Any] | None:
        return None if self._adds_to_earlier else {"loop": "closure"}

    def begin(self, guard: Guard, optimizer: Optimizer, closure: Callable[[], Any]) -> Step:
        self._closure, self.result, self.roots = closure, None, (closure,)
        self._why_no_replay = None
        self.state.finder.code.adopt(closure)
        return Step(guard, self, optimizer)

    def checked(self, step: Step, plain: PlainLoop, peers: Peers) -> Callable[..., Any]:
        """The closure to give the optimizer. It calls the user's, and has the guard check that."""
        assert self._closure is not None
        return partial(plain.boundary.cross, partial(self._check, step, plain, peers), self._closure)

    def _check(self, step: Step, plain: PlainLoop, peers: Peers, closure: Runner, /, *args: Any, **kwargs: Any) -> Any:
        """The arguments after `closure` are the optimizer's for it, as a line search gives them."""
        self._arguments = args, kwargs
        before = _torch.collectives_so_far()
        self._run(step, closure)
        after = _torch.collectives_so_far()
        if not step.times_checked and peers.miss_this_step(shared_a_pass=after[0] > before[0]):
            return self._check_alone(step)
        if after != before and step.guard.context.ranks.size == 1:
            self._why_no_replay = _WAITS_FOR_OTHERS
        if plain.restore_weights():  # which SAM has moved by the bad gradient of an earlier pass
            self._why_no_replay = _EARLIER_FAULT
        if step.check():
            self.result = self._latest
        return self.result

    def _check_alone(self, step: Step) -> Any:
        if self.scaler is None and refuses_lone_step(step.optimizer):
            step.abandon()
        return self.result

    def _run(self, step: Step, closure: Runner) -> None:
        self._earlier = StartingGradients(step.parameters, copy=self._copies_earlier is not False)
        self.result = step.run(partial(self._call, closure), None)
        survived = False if self.gradients_cleared else self._earlier.survive_in(step.parameters)
        self._adds_to_earlier = bool(survived)
        if survived is not None:
            self._copies_earlier = bool(self._copies_earlier) or survived

    def _call(self, changed: Runner | None = None) -> Any:
        assert self._closure is not None
        self.gradients_cleared = False
        with torch.enable_grad():
            args, kwargs = self._arguments
            self._latest = (changed or self._closure)(*args, **kwargs)
        return self._latest

    def end(self) -> None:
        self._closure = self._latest = self.result = None
        self._earlier, self.roots = _NO_GRADIENTS, ()
        self._arguments = (), {}


def _captured(closure: Any) -> Variables:
    """A closure has no batch argument, so its inputs are named after the variables that it reads."""
    variables: dict[str, Any] = {}
    arguments, keywords = (), {}
    if isinstance(closure, partial):
        closure, arguments, keywords = closure.func, closure.args, closure.keywords
    try:
        bound = inspect.signature(closure).bind_partial(*arguments, **keywords)
        bound.apply_defaults()
        variables |= bound.arguments
        captured = inspect.getclosurevars(inspect.unwrap(closure))
        outer, outputs = {**captured.nonlocals, **captured.globals}, outputs_of(closure)
        variables |= {name: value for name, value in outer.items() if name not in outputs}
    except (TypeError, ValueError):  # not a Python function; the ops can still be named
        pass
    return Variables({name: value for name, value in variables.items() if _is_data(value)})


def _is_data(value: Any) -> bool:
    if isinstance(value, Tensor | Mapping | list | tuple) or dataclasses.is_dataclass(value):
        return not any(tensor.requires_grad for _, tensor in named_tensors(value))
    return isinstance(value, int | float | str)
