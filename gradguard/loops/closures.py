"""The loop `optimizer.step(closure)`. It is the simplest adapter, and the one to read before writing another.

The closure runs the forward and backward pass, so a replay is one more call of it. A step goes like this:

    step = loop.begin(guard, optimizer, closure)
    try:
        step.take(optimizer.step, loop.checked(step, plain, peers))
    finally:
        loop.end()

The optimizer calls the checked closure, which has the step `run` the user's and then `check` the gradients. If they
are bad, the step calls back: `why_no_replay`, then `rerun` for each replay, and `withhold` for a skip.
"""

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
    """Guards the steps of an optimizer that is given a closure. Each call of the closure is a step's only batch."""

    hands_over_closure = True

    def __init__(
        self,
        model: nn.Module,
        optimizers: Callable[[], list[Optimizer]],
        scaler: GradScaler | None = None,
        wrapper: Optimizer | None = None,
    ) -> None:
        """`wrapper` is the optimizer that the scaler knows, if that is not the one that steps."""
        self._model = model
        self._optimizers = optimizers
        self._wrapper = wrapper
        self.scaler = scaler
        self.number = 0
        """The caller counts the steps, and sets this before each."""
        self.gradients_cleared = False
        """Set by `zero_grad`, which may zero the gradients in place, so that they would seem to have been added to."""
        self._copies_gradients: bool | None = None
        """Whether closures add to the gradients that they find. Copies are made until that is known."""

        # Of the running step.
        self.result: Any = None
        """What the closure returned in the pass that counts."""
        self._latest_result: Any = None
        """What it returned last, be that in a replay."""
        self._closure: Callable[[], Any] | None = None
        self._arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        """The optimizer's arguments for the closure, as a line search gives them."""
        self._starting_gradients = _NO_GRADIENTS
        self._adds_to_gradients = False
        """Whether the closure has added to the starting gradients, which a replay must then begin with too."""
        self._why_no_replay: Reason | None = None

    # The course of a step: what the loop asks of the core.

    def begin(self, guard: Guard, optimizer: Optimizer, closure: Callable[[], Any]) -> Step:
        """Make the step, which saves what a replay or a skip must go back to. Call before the optimizer's `step`."""
        self._closure = closure
        self.result = None
        self._why_no_replay = None
        # The closure is the user's code as much as the model is, so what it writes to must be rewound too.
        self.roots = (closure,)
        self.state.finder.code.adopt(closure)
        return Step(guard, self, optimizer)

    def checked(self, step: Step, plain: PlainLoop, peers: Peers) -> Callable[..., Any]:
        """The closure to give the optimizer. It calls the user's, and has the guard check that.

        `plain` is the loop that hears the same optimizer's passes outside the closure.
        """
        assert self._closure is not None
        # The optimizer is the user's code, so its call comes in through the boundary.
        return partial(plain.boundary.cross, partial(self._check, step, plain, peers), self._closure)

    def _check(self, step: Step, plain: PlainLoop, peers: Peers, closure: Runner, /, *args: Any, **kwargs: Any) -> Any:
        """Run the closure and check its gradients. Raises `StepSkipped` to get out of the optimizer's `step`."""
        self._arguments = args, kwargs
        before = _torch.collectives_so_far()
        self._run_first_pass(step, closure)
        after = _torch.collectives_so_far()

        met_all_ranks = after[0] > before[0]
        if not step.times_checked and peers.miss_this_step(shared_a_pass=met_all_ranks):
            return self._check_alone(step)
        if after != before and step.guard.context.ranks.size == 1:
            self._why_no_replay = _WAITS_FOR_OTHERS
        if plain.restore_weights():  # which SAM has moved by the bad gradient of an earlier pass
            self._why_no_replay = _EARLIER_FAULT

        was_repaired = step.check()
        if was_repaired:
            self.result = self._latest_result
        return self.result

    def _run_first_pass(self, step: Step, closure: Runner) -> None:
        """Have the step run the closure, and learn whether that clears the gradients or adds to them."""
        self._starting_gradients = StartingGradients(step.parameters, copy=self._copies_gradients is not False)
        self.result = step.run(partial(self._call, closure), None)  # `rerun` needs no record of the batch
        survived = False if self.gradients_cleared else self._starting_gradients.survive_in(step.parameters)
        self._adds_to_gradients = bool(survived)
        if survived is not None:  # a closure that found no gradients has shown nothing
            self._copies_gradients = bool(self._copies_gradients) or survived

    def _check_alone(self, step: Step) -> Any:
        """Skip a bad step with no vote, since the other ranks are elsewhere. A scaler withholds one by itself."""
        if self.scaler is None and refuses_lone_step(step.optimizer):
            step.abandon()
        return self.result

    def _call(self, stand_in: Runner | None = None) -> Any:
        """Run one pass, first or not: the user's closure, or else `stand_in`."""
        assert self._closure is not None
        self.gradients_cleared = False
        closure = stand_in or self._closure
        args, kwargs = self._arguments
        with torch.enable_grad():  # an optimizer's `step` may have switched it off
            self._latest_result = closure(*args, **kwargs)
        return self._latest_result

    def end(self) -> None:
        """Let go of the closure and its results, which hold a batch and perhaps a graph."""
        self._closure = None
        self.roots = ()
        self._arguments = (), {}
        self.result = None
        self._latest_result = None
        self._starting_gradients = _NO_GRADIENTS

    # The `Loop` protocol: what the core asks of the loop.

    @cached_property
    def state(self) -> ModelState:  # type: ignore[override]
        return ModelState(self._model)  # not before the first step: Fabric moves the model in `setup`

    def optimizers(self) -> list[Optimizer]:
        return self._optimizers()

    def why_no_replay(self) -> Reason | None:
        if self._why_no_replay is not None:
            return self._why_no_replay
        if not self._adds_to_gradients:
            return None
        if not self._starting_gradients.is_copied:
            return _GRADIENTS_LOST
        return None if self._starting_gradients.were_finite else _EARLIER_FAULT

    def rerun(self, record: Any, sync: bool) -> Rerun:
        """Ready another call of the closure, with the gradients as the first one found them."""
        self._starting_gradients.restore()
        closure = self._closure
        variables = _captured(closure)
        assert closure is not None

        def on(changed: Variables) -> Runner:
            return partial(self._call, rebound(closure, variables, changed))

        return Rerun(self._call, variables, on)

    def batches(self) -> list[Any]:
        return [_captured(self._closure)] if self._closure else []

    def withhold(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        super().withhold(self._wrapper or optimizer, parameters)

    def recipe(self) -> dict[str, Any] | None:
        """None for a closure that adds to earlier gradients, since a reproducer starts with none."""
        return None if self._adds_to_gradients else {"loop": "closure"}


def _captured(closure: Any) -> Variables:
    """The closure's batch. It has no argument for one, so that is the data in the variables that it reads, by name."""
    variables: dict[str, Any] = {}
    arguments = ()
    keywords = {}
    if isinstance(closure, partial):
        arguments = closure.args
        keywords = closure.keywords
        closure = closure.func
    try:
        bound = inspect.signature(closure).bind_partial(*arguments, **keywords)
        bound.apply_defaults()
        variables |= bound.arguments
        captured = inspect.getclosurevars(inspect.unwrap(closure))
        outer = {**captured.nonlocals, **captured.globals}
        outputs = outputs_of(closure)
        variables |= {name: value for name, value in outer.items() if name not in outputs}
    except (TypeError, ValueError):  # not a Python function; the ops can still be named
        pass
    return Variables({name: value for name, value in variables.items() if _is_data(value)})


def _is_data(value: Any) -> bool:
    """Whether a variable can be part of a batch. One that holds weights or a graph cannot."""
    if isinstance(value, Tensor | Mapping | list | tuple) or dataclasses.is_dataclass(value):
        return not any(tensor.requires_grad for _, tensor in named_tensors(value))
    return isinstance(value, int | float | str)
