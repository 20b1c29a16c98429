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

_STEPS_TO_REVIEW = 3
_MOST_EARLY_PASSES = 64


class PlainLoop(Loop):
    """Make it before the first forward pass if possible: a skip goes back to the buffers that it then finds."""

    listener: Listener

    def __init__(
        self, model: nn.Module, optimizers: Callable[[], list[Optimizer]], boundary: Boundary, wait: Wait | None = None
    ) -> None:
        self.boundary = boundary
        self.unguarded_updates: UnguardedUpdates | None = None
        """If set, it is shown the weights until the first step."""
        self.model, self._optimizers, self.wait, self.number = model, optimizers, wait or Wait(), 0
        self.passes = HeardPasses()
        self.scale: Tensor | None = None
        self.skipped = False
        """Whether the guard kept the last step from being taken."""
        self._guard: Guard | None = None
        self._known_to_scaler: Optimizer | None = None
        self._tree, self._steps = ModuleTree(model), 0
        self._heard, self._most_passes = 0, math.inf
        self._is_compiled: bool | None = None  # unknown until a pass has been heard
        self._spare: SpareWeights | None = None
        self._save_buffers(self.parameters())
        this_threads_listener().add(self)

    def close(self) -> None:
        self.listener.remove(self)

    def rerun(self, record: Any, sync: bool) -> Rerun:
        raise NotImplementedError("a step with no closure cannot be replayed")

    def optimizers(self) -> list[Optimizer]:
        return self._optimizers()

    def parameters(self) -> list[Tensor]:
        return list({id(each): each for optimizer in self._optimizers() for each in parameters_of(optimizer)}.values())

    def owns(self, optimizer: Optimizer) -> bool:
        return any(each.param_groups is optimizer.param_groups for each in self._optimizers())

    def withhold(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """The scaler must learn of the step, and its `update` is the caller's."""
        known = self._known_to_scaler or optimizer
        if self.scaler is not None and not _torch.has_unscaled(self.scaler, known):
            self.scaler.unscale_(known)

    def follow_a_step(self, guard: Guard, optimizer: Optimizer, update: Callable[[], Any]) -> Any:
        """For an optimizer whose gradients were checked with those of the last."""
        with this_threads_listener().stepping(self), ExitStack() as stack:
            if (factor := factor_of(optimizer, guard.history.lr_factor)) != 1:
                stack.callback(LoweredRates(optimizer, factor).restore)
            return update()

    def follow_a_skip(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        """For an optimizer that would step on the passes of a step that was skipped."""
        self.scaler = scaler
        with this_threads_listener().stepping(self):
            self.withhold(optimizer, parameters := parameters_of(optimizer))
            zero_gradients(parameters, [each.grad for each in parameters])

    def wants(self) -> tuple[Plan, RunContext, bool] | None:
        guard, wait = self._guard, self.wait
        if guard is None or not (wait.is_on or wait.candidates.entries or guard.history.plan.within_passes.entries):
            return None
        return guard.history.plan.within_passes | wait.candidates, guard.context, wait.is_on

    def heard(self, roots: tuple[Tensor, ...]) -> None:
        self._heard += 1
        if self._heard == 1:
            self.buffers.note_first_pass()
        if not self._steps and self.unguarded_updates and self.unguarded_updates.show_now(self.parameters):
            warn_unprotected(BYPASSED)
        if self._steps <= _STEPS_TO_REVIEW:
            self._is_compiled = self._is_compiled or has_compiled_nodes(roots)
        self.passes.last_roots = roots if self.scale is not None or not self._steps else ()
        self.passes.losses += [as_loss(each) for each in roots if each.numel() == 1]
        if self._spare is None and self._heard < min(self._most_passes, _MOST_EARLY_PASSES):  # more may follow
            with suppress(RuntimeError, MemoryError):
                if not all_finite(gradients_of(parameters := self.parameters())):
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
        """`update` steps the first optimizer. The others will step on the same passes, and share its verdict."""
        if self._guard is not guard:
            self._guard, self.state = guard, ModelState(self.model)  # not before: Fabric moves the model in `setup`
        self.scaler, self._known_to_scaler, self.skipped = scaler, known_to_scaler, False
        with this_threads_listener().stepping(self):
            passes, self.passes = self.passes, HeardPasses()
            passes.are_eager = self._is_compiled is False
            if self.restore_weights():
                passes.forget_echoes()
            self._note_scale(passes, known_to_scaler or optimizers[0])
            self.buffers.placeholders = guard.non_finite.placeholders
            step = OpenStep(guard, self, optimizers, self.buffers, self.wait, passes)
            try:
                return step.take(lambda: (step.check(), update())[1])
            finally:
                self.skipped = step.was_undone
                self._count_step()
                self._save_buffers(step.parameters)

    def step_on_trial(self, trial: TrialStep, update: Callable[..., Any], closure: Callable[..., Any] | None) -> Any:
        """Before any guard exists."""
        with this_threads_listener().stepping(self):
            result = trial.take(update, closure)
        self.skipped = trial.was_taken_back
        self._end_unrecorded_step(trial.was_bad)
        return result

    def step_alone(self, optimizer: Optimizer, update: Callable[[], Any], has_scaler: bool) -> Any:
        """While the ranks that this one votes with are elsewhere. A scaler withholds a bad step by itself."""
        with this_threads_listener().stepping(self):
            self.skipped = not has_scaler and refuses_lone_step(optimizer)
            result = None if self.skipped else update()
        self._end_unrecorded_step(self.skipped)
        return result

    def _end_unrecorded_step(self, was_bad: bool) -> None:
        self.passes = HeardPasses()
        self.restore_weights()
        if was_bad:
            self.buffers.restore()
        self._count_step()
        self._save_buffers(self.parameters())

    @contextmanager
    def stepping_by_closure(self) -> Iterator[None]:
        """Around a step that a closure loop guards. SAM runs one pass before its closure."""
        self.buffers.is_stale = True
        try:
            with this_threads_listener().stepping(self):
                yield
        finally:
            self.passes = HeardPasses()
            self.restore_weights()
            self._heard += bool(self._heard)
            self._count_step()

    def _count_step(self) -> None:
        self._most_passes = max(self._most_passes, self._heard) if self._steps else self._heard
        self._heard, self._steps = 0, self._steps + 1

    def restore_weights(self) -> bool:
        """Put back those that a bad gradient has spoiled before the step. Returns whether there were any."""
        spare, self._spare = self._spare, None
        return spare is not None and spare.restore_spoiled()

    def _note_scale(self, passes: HeardPasses, optimizer: Optimizer) -> None:
        scaler = self.scaler
        self.scale = scale = None if scaler is None else _torch.loss_scale(scaler)
        self.is_unscaled = scaler is not None and _torch.has_unscaled(scaler, optimizer)
        if scale is not None:
            passes.losses = [each / scale.to(each.device) for each in passes.losses if each is not None]

    def _save_buffers(self, parameters: list[Tensor]) -> None:
        try:
            buffers = self._tree.snapshot(reviews_shelf=self._steps <= _STEPS_TO_REVIEW).buffers
            attributes = self._tree.finder.snapshot((), modules_only=True)
        except Exception as error:
            warn_of(repr(error))
            buffers, attributes = [], NO_STATE
        self.buffers: EarlierBuffers = EarlierBuffers(buffers, attributes, parameters)
        self.buffers.comm_hooks = [*map(SavedHookState, self.state.comm_hooks)] if self._guard else []
