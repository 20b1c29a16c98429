"""The loop `loss.backward(); optimizer.step()`, which calls the guard only when its passes are over."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.core.boundary import Boundary, warn_unprotected
from gradguard.core.guard import Guard
from gradguard.core.loop import Loop
from gradguard.loops.peers import TrialStep, refuses_lone_step
from gradguard.loops.plain.heard_passes import HeardPasses, has_compiled_nodes
from gradguard.loops.plain.listener import Listener, this_threads_listener
from gradguard.loops.plain.open_step import OpenStep
from gradguard.loops.plain.waiting import Wait
from gradguard.loops.unguarded import BYPASSED, UnguardedUpdates
from gradguard.ops import all_finite
from gradguard.records.errors import warn_of
from gradguard.repair.context import RunContext
from gradguard.repair.plan import Plan
from gradguard.state.between_steps import EarlierBuffers, SpareWeights, zero_gradients
from gradguard.state.comm_hooks import SavedHookState
from gradguard.state.gradients import gradients_of
from gradguard.state.module_tree import ModuleTree
from gradguard.state.python.snapshot import NO_STATE
from gradguard.state.rates import LoweredRates, factor_of
from gradguard.state.step_record import ModelState, Rerun, as_loss
from gradguard.state.weights import parameters_of

_STEPS_TO_REVIEW = 3  # the first few show whether the model is compiled, and which large buffers it writes
_MOST_EARLY_PASSES = 64  # after so many in one step, gradients are no longer scanned ahead of it


class PlainLoop(Loop):
    """Guards steps that have no closure. The thread's `Listener` tells it of the passes between them.

    Make it before the first forward pass if possible: a skip goes back to the buffers that it then finds.
    """

    listener: Listener

    def __init__(
        self, model: nn.Module, optimizers: Callable[[], list[Optimizer]], boundary: Boundary, wait: Wait | None = None
    ) -> None:
        self.boundary = boundary
        self.unguarded_updates: UnguardedUpdates | None = None
        """If set, it is shown the weights until the first step."""
        self.model = model
        self._optimizers = optimizers
        self.wait = wait or Wait()
        self.number = 0
        self.passes = HeardPasses()
        """Those since the last step."""
        self.scale: Tensor | None = None
        """The loss scale, as the last step found it."""
        self.skipped = False
        """Whether the guard kept the last step from being taken."""
        self._guard: Guard | None = None
        self._known_to_scaler: Optimizer | None = None
        self._tree = ModuleTree(model)
        self._steps = 0
        self._heard = 0
        """How many backward passes there have been since the last step."""
        self._most_passes = math.inf
        """The most that a step has had."""
        self._is_compiled: bool | None = None  # unknown until a pass has been heard
        self._spare: SpareWeights | None = None
        """Saved after a bad pass that others may follow, since SAM moves the weights between its passes."""
        self._save_buffers(self.parameters())
        this_threads_listener().add(self)

    def close(self) -> None:
        self.listener.remove(self)

    def rerun(self, record: Any, sync: bool) -> Rerun:
        raise NotImplementedError("a step with no closure cannot be replayed")

    def optimizers(self) -> list[Optimizer]:
        return self._optimizers()

    def parameters(self) -> list[Tensor]:
        """Those of all its optimizers, each once."""
        by_id = {id(parameter): parameter for optimizer in self._optimizers() for parameter in parameters_of(optimizer)}
        return list(by_id.values())

    def owns(self, optimizer: Optimizer) -> bool:
        """Whether this is one of its optimizers, or a wrapper that shares the groups of one."""
        return any(own.param_groups is optimizer.param_groups for own in self._optimizers())

    def withhold(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Let the scaler learn of a skipped step. Its `update` is left to the caller."""
        known = self._known_to_scaler or optimizer
        if self.scaler is not None and not _torch.has_unscaled(self.scaler, known):
            self.scaler.unscale_(known)

    def follow_a_step(self, guard: Guard, optimizer: Optimizer, update: Callable[[], Any]) -> Any:
        """Step an optimizer whose gradients were checked with those of the last, at the rate that rollbacks left."""
        with this_threads_listener().stepping(self), ExitStack() as stack:
            if (factor := factor_of(optimizer, guard.history.lr_factor)) != 1:
                stack.callback(LoweredRates(optimizer, factor).restore)
            return update()

    def follow_a_skip(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        """Skip the step of an optimizer that would step on the passes of a step that was skipped."""
        self.scaler = scaler
        with this_threads_listener().stepping(self):
            parameters = parameters_of(optimizer)
            self.withhold(optimizer, parameters)
            zero_gradients(parameters, [parameter.grad for parameter in parameters])

    def wants(self) -> tuple[Plan, RunContext, bool] | None:
        """The plan for its next passes, and whether to trace them. None if they can run as they are."""
        guard = self._guard
        wait = self.wait
        if guard is None:
            return None
        if not (wait.is_on or wait.candidates.entries or guard.history.plan.within_passes.entries):
            return None
        return guard.history.plan.within_passes | wait.candidates, guard.context, wait.is_on

    def heard(self, roots: tuple[Tensor, ...]) -> None:
        """Note a backward pass from these roots, which has added to the gradients."""
        self._heard += 1
        if self._heard == 1:
            self.buffers.note_first_pass()
        if not self._steps and self.unguarded_updates and self.unguarded_updates.show_now(self.parameters):
            warn_unprotected(BYPASSED)
        if self._steps <= _STEPS_TO_REVIEW:
            self._is_compiled = self._is_compiled or has_compiled_nodes(roots)
        self.passes.last_roots = roots if self.scale is not None or not self._steps else ()
        self.passes.losses += [as_loss(root) for root in roots if root.numel() == 1]
        if self._spare is None and self._heard < min(self._most_passes, _MOST_EARLY_PASSES):  # more may follow
            with suppress(RuntimeError, MemoryError):
                parameters = self.parameters()
                if not all_finite(gradients_of(parameters)):
                    self._spare = SpareWeights(parameters)
                    self.passes.mark()

    def step(
        self,
        guard: Guard,
        optimizers: Sequence[Optimizer],
        update: Callable[[], Any],
        scaler: GradScaler | None = None,
        known_to_scaler: Optimizer | None = None,
    ) -> Any:
        """Check the passes that have been heard, and take the step or skip it.

        `update` steps the first optimizer. The others will step on the same passes, and share its verdict.
        """
        if self._guard is not guard:
            self.state = ModelState(self.model)  # not before: Fabric moves the model in `setup`
            self._guard = guard
        self.scaler = scaler
        self._known_to_scaler = known_to_scaler
        self.skipped = False
        with this_threads_listener().stepping(self):
            passes = self.passes
            self.passes = HeardPasses()
            passes.are_eager = self._is_compiled is False
            if self.restore_weights():
                passes.forget_echoes()
            self._note_scale(passes, known_to_scaler or optimizers[0])
            self.buffers.placeholders = guard.non_finite.placeholders
            step = OpenStep(guard, self, optimizers, self.buffers, self.wait, passes)

            def check_and_update() -> Any:
                step.check()
                return update()

            try:
                return step.take(check_and_update)
            finally:
                self.skipped = step.was_undone
                self._count_step()
                self._save_buffers(step.parameters)

    def step_on_trial(self, trial: TrialStep, update: Callable[..., Any], closure: Callable[..., Any] | None) -> Any:
        """Take a `TrialStep`, for which no guard exists yet."""
        with this_threads_listener().stepping(self):
            result = trial.take(update, closure)
        self.skipped = trial.was_taken_back
        self._end_unrecorded_step(trial.was_bad)
        return result

    def step_alone(self, optimizer: Optimizer, update: Callable[[], Any], has_scaler: bool) -> Any:
        """Take a step or skip it with no vote, while the other ranks are elsewhere.

        A scaler withholds a bad step by itself.
        """
        with this_threads_listener().stepping(self):
            self.skipped = not has_scaler and refuses_lone_step(optimizer)
            result = None if self.skipped else update()
        self._end_unrecorded_step(self.skipped)
        return result

    def _end_unrecorded_step(self, was_bad: bool) -> None:
        """Get ready for the next step, after one that no `Step` has seen."""
        self.passes = HeardPasses()
        self.restore_weights()
        if was_bad:
            self.buffers.restore()
        self._count_step()
        self._save_buffers(self.parameters())

    @contextmanager
    def stepping_by_closure(self) -> Iterator[None]:
        """Stand aside for a step that a closure loop guards. SAM runs one pass before its closure."""
        self.buffers.is_stale = True
        try:
            with this_threads_listener().stepping(self):
                yield
        finally:
            self.passes = HeardPasses()
            self.restore_weights()
            if self._heard:  # then the closure's pass was one more of the same step
                self._heard += 1
            self._count_step()

    def _count_step(self) -> None:
        self._most_passes = max(self._most_passes, self._heard) if self._steps else self._heard
        self._heard = 0
        self._steps = self._steps + 1

    def restore_weights(self) -> bool:
        """Put back the weights that a bad gradient has spoiled before the step. Returns whether there were any."""
        spare = self._spare
        self._spare = None
        return spare is not None and spare.restore_spoiled()

    def _note_scale(self, passes: HeardPasses, optimizer: Optimizer) -> None:
        """Read the loss scale, and take it out of the losses, which were heard as backward got them."""
        scaler = self.scaler
        self.scale = scale = None if scaler is None else _torch.loss_scale(scaler)
        self.is_unscaled = scaler is not None and _torch.has_unscaled(scaler, optimizer)
        if scale is not None:
            passes.losses = [loss / scale.to(loss.device) for loss in passes.losses if loss is not None]

    def _save_buffers(self, parameters: list[Tensor]) -> None:
        """Save what a skip of the next step goes back to. Nothing will tell when that step's first pass begins."""
        try:
            buffers = self._tree.snapshot(reviews_file=self._steps <= _STEPS_TO_REVIEW).buffers
            attributes = self._tree.finder.snapshot((), modules_only=True)
        except Exception as error:
            warn_of(repr(error))
            buffers = []
            attributes = NO_STATE
        self.buffers: EarlierBuffers = EarlierBuffers(buffers, attributes, parameters)
        self.buffers.comm_hooks = [*map(SavedHookState, self.state.comm_hooks)] if self._guard else []
