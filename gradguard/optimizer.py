"""The guard around an optimizer, for plain loops and Fabric."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard._torch import never_compiled
from gradguard.core.boundary import Boundary, warn_unprotected
from gradguard.core.guard import Guard
from gradguard.core.history import History
from gradguard.diagnosis.batch_indices import BatchIndices
from gradguard.loops.closures import ClosureLoop
from gradguard.loops.ending import end_with
from gradguard.loops.models import model_holding
from gradguard.loops.peers import WITH_SOME_RANKS, Company, Peers, TrialStep
from gradguard.loops.plain.loop import PlainLoop
from gradguard.loops.request import claim
from gradguard.loops.scalers import tap_scalers
from gradguard.loops.start import Run, start
from gradguard.loops.unguarded import UnguardedUpdates
from gradguard.monkeypatch import patched
from gradguard.outputs.log_folder import log_folder
from gradguard.outputs.summary import RunSummary
from gradguard.policy import Policy, PolicyLike, load_policy
from gradguard.state.weights import parameters_of


def _of_the_inner(name: str) -> Any:
    """A property that reads and writes this attribute of the wrapped optimizer."""
    return property(lambda self: getattr(self._inner, name), lambda self, value: setattr(self._inner, name, value))


class GuardedOptimizer(Optimizer, RunSummary):
    """Wraps an optimizer so that `step(closure)` repairs or skips a step with non-finite gradients.

    The closure runs the forward and backward pass on a fixed batch and returns the loss; it is called again to replay.
    Without a closure, a new fault costs two skipped steps, and is mended from then on. With a `scaler`, scale the loss
    as usual, and leave `scaler.step` and `scaler.update` to this `step`; with no closure, you may instead call them
    yourself. Reports go to `gradguard_logs` under `log_dir`.
    Ranks that share their gradients vote on each step.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        policy: PolicyLike = None,
        log_dir: str | os.PathLike[str] | None = None,
        scaler: GradScaler | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"`optimizer` must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a torch.nn.Module, got {type(model).__name__}")
        self._wrap(optimizer, load_policy(policy), log_folder(log_dir), scaler)
        self._boundary.run(self._listen, model)

    def _wrap(self, optimizer: Optimizer, policy: Policy, folder: Path, scaler: GradScaler | None) -> None:
        """Set up all that needs no model, which a copy does not have yet."""
        self._inner = optimizer
        self._policy = policy
        self._history = History()
        self._folder = folder

        fabric_scaler = _fabric_scaler(optimizer)
        scaler = fabric_scaler or scaler
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._inner_scales = fabric_scaler is not None
        """Whether the wrapped optimizer's `step` goes through the scaler by itself."""
        self._known_to_scaler = vars(optimizer)["_optimizer"] if self._inner_scales else self
        """The optimizer under which the scaler notes that it has unscaled."""
        self._scaler_is_stepping = False
        """True while the scaler may call `step` back, for a step that is being guarded already."""

        self._steps = 0
        self._guard: Guard | None = None
        self.skipped = False
        """Whether the last step was skipped or rolled back. Hold back your scheduler when it was."""
        self._listening = ExitStack()
        self._boundary = Boundary(self._listening.close)
        self._is_attached = False
        """Whether `_listen` has run to its end."""
        self._boundary.run(claim, self)
        self._boundary.run(_tap_scalers)

    def _listen(self, model: nn.Module) -> None:
        """Make the two loops, for steps with a closure and without, and begin to hear passes and batch indices."""
        self._model = model
        inner = self._inner  # so that the lambda does not keep `self` alive
        self._loop = ClosureLoop(model, lambda: [inner], self._scaler, self._known_to_scaler)
        self._plain = PlainLoop(self._model, self._loop.optimizers, self._boundary)
        self._plain.unguarded_updates = UnguardedUpdates()
        self._listening.callback(self._plain.close)

        self._batch_indices = BatchIndices()
        patches = self._listening.enter_context(ExitStack())
        patches.enter_context(self._batch_indices.listening())
        weakref.finalize(self, patches.close)
        self._is_attached = True

    def summary(self) -> str:
        """The table of steps by site and outcome."""
        if self._guard is not None:
            self._guard.counters.flush()
        return super().summary()

    @cached_property
    def _peers(self) -> Peers:
        return Peers(self._inner)

    def _started(self) -> Guard:
        """The guard. It starts at the first step: by then the process group exists and the model is on its device."""
        if self._guard is None:
            together = self._peers.company is Company.ALL
            run = Run(
                self._policy,
                self._model,
                self._history,
                self._folder,
                together=together,
                batch_indices=self._batch_indices,
            )
            self._guard = start(run, self._boundary)
            end_with(self, self._guard.counters, self._folder)
        return self._guard

    # Read through each time: `load_state_dict` replaces them.
    param_groups = _of_the_inner("param_groups")
    state = _of_the_inner("state")
    defaults = _of_the_inner("defaults")

    # The optimizer runs all hooks, so that each runs once.
    register_step_pre_hook = _of_the_inner("register_step_pre_hook")
    register_step_post_hook = _of_the_inner("register_step_post_hook")
    register_state_dict_pre_hook = _of_the_inner("register_state_dict_pre_hook")
    register_state_dict_post_hook = _of_the_inner("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _of_the_inner("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _of_the_inner("register_load_state_dict_post_hook")

    def __getattr__(self, name: str) -> Any:
        """The optimizer's own public methods and settings, such as a schedule-free one's `train` and `eval`."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)
        if self._is_attached:
            self._plain.buffers.is_stale = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._is_attached:
            self._loop.gradients_cleared = True
        self._inner.zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        """What a copy needs. It starts a record of its own, and finds its model when it first steps."""
        if self._scaler is not None:  # the copy's would not be the one that scales the loss
            raise TypeError("a GuardedOptimizer with a scaler cannot be pickled or copied: save its `state_dict()`")
        return {"optimizer": self._inner, "policy": self._policy, "folder": self._folder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._wrap(state["optimizer"], state["policy"], state["folder"], None)

    def step(self, closure: Callable[..., Any] | None = None, **options: Any) -> Any:
        """Take a step, or repair or skip it. `options` go to the optimizer's own `step`.

        Returns what the optimizer does, or else the closure's loss: repaired after a repair, bad after a skip.
        """
        if self._scaler_is_stepping:
            return self._inner.step(**options)
        self.skipped = False
        return self._boundary.cross(self._guarded_step, partial(self._plain_step, options), closure)

    def _plain_step(self, options: dict[str, Any], closure: Callable[..., Any] | None = None) -> Any:
        """The step as it is without the guard. A scaler takes no closure, so under one the closure is run first."""
        if closure is None:
            return self._update(options)
        if self._scaler is None:
            return self._inner.step(closure, **options)
        loss = closure()
        self._update(options)
        return loss

    def _guarded_step(
        self, update: Callable[..., Any], closure: Callable[..., Any] | None = None, scaler: GradScaler | None = None
    ) -> Any:
        """Guard `update` in the way that suits this step. `scaler` is one that the user has called, and will update."""
        if not self._is_attached:
            self._listen(model_holding(parameters_of(self._inner)))
        if not self._steps:
            self._peers.meet(closure is not None)
        has_scaler = (scaler or self._scaler) is not None
        if self._peers.need_a_trial(has_scaler):
            return self._step_on_trial(update, closure)
        if self._peers.company is Company.SOME:
            return update(closure)
        if closure is not None:
            return self._step_by_closure(update, closure)
        if self._peers.miss_this_step():
            result = self._plain.step_alone(self._inner, update, has_scaler)
            self.skipped = self._plain.skipped
            return result
        result = self._step_plainly(update, scaler or self._scaler)
        if self.skipped and scaler is None and self._scaler is not None:
            self._scaler.update()  # as `_update` would have
        return result

    def _step_on_trial(self, update: Callable[..., Any], closure: Callable[..., Any] | None) -> Any:
        """Take a step that shows whether the optimizer waits for other ranks."""
        trial = TrialStep(self._inner)
        result = self._plain.step_on_trial(trial, update, closure)
        self._peers.learn(trial)
        self.skipped = trial.was_taken_back
        self._steps += 1
        if self._peers.company is Company.SOME:
            warn_unprotected(WITH_SOME_RANKS)
        return result

    def _step_by_closure(self, update: Callable[..., Any], closure: Callable[..., Any]) -> Any:
        """Take a step that can be replayed. It counts only if the optimizer calls the closure."""
        guard = self._started()
        loop = self._loop
        loop.number = self._steps
        with self._plain.stepping_by_closure():
            step = loop.begin(guard, self._inner, closure)
            try:
                with guard.preinstalled():
                    result = step.take(update, loop.checked(step, self._plain, self._peers))
                return loop.result if result is None or step.was_undone else result
            finally:
                self.skipped = step.was_undone
                self._steps += bool(step.times_checked)
                loop.end()

    def _step_plainly(self, update: Callable[[], Any], scaler: GradScaler | None) -> Any:
        """Take a step whose passes the user's loop has run already."""
        self._plain.number = self._steps
        try:
            return self._plain.step(self._started(), [self._inner], update, scaler, self._known_to_scaler)
        finally:
            self.skipped = self._plain.skipped
            self._steps = self._steps + 1

    def _update(self, options: dict[str, Any]) -> Any:
        """Step the optimizer on the gradients that it has, through the scaler if there is one."""
        if self._scaler is None or self._inner_scales:
            return self._inner.step(**options)
        # The scaler is given this wrapper, as the user's own `unscale_` was, or it would unscale twice.
        result = self._through_scaler(partial(self._scaler.step, self, **options))
        self._scaler.update()
        return result

    def _through_scaler(self, update: Callable[[], Any]) -> Any:
        """Run a scaler's step, and have its call of `step` go straight to the wrapped optimizer."""
        with patched(self, "_scaler_is_stepping", True):
            return update()


@cache
def _tap_scalers() -> None:
    """Have `scaler.step(optimizer)` come to the guard first, if the optimizer is a `GuardedOptimizer`."""

    @never_compiled
    def step(plain: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer) -> Any:
        update = partial(plain, scaler, optimizer)
        if not isinstance(optimizer, GuardedOptimizer) or optimizer._scaler_is_stepping:
            return update()
        optimizer.skipped = False
        guarded = partial(optimizer._guarded_step, scaler=scaler)
        return optimizer._boundary.cross(guarded, partial(optimizer._through_scaler, update))

    tap_scalers(step)


def _fabric_scaler(optimizer: Optimizer) -> GradScaler | None:
    """Fabric's scaler, if the optimizer is from `fabric.setup` and so steps through that by itself."""
    precision = getattr(vars(optimizer).get("_strategy"), "precision", None)
    return getattr(precision, "scaler", None)
