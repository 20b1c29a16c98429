"""The guard around a closure, for plain loops and Fabric."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard.closures import ClosureRecorder
from gradguard.guard import Guard, StepSkipped
from gradguard.incident import Incident, Swap
from gradguard.policy import PolicyLike, load_policy
from gradguard.report import text
from gradguard.report.reporter import Reporter


class GuardedOptimizer(Optimizer):
    """Wraps an optimizer so that `step(closure)` repairs or skips a step with non-finite gradients.

    The closure runs the forward and backward pass on a fixed batch and returns the loss; it is called again to replay.
    Without a closure, `step` can only detect and skip. With a `scaler`, scale the loss in the closure as usual, and
    leave `scaler.step` and `scaler.update` to this `step`. Reports go to `gradguard_logs` under `log_dir`.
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
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise NotImplementedError("GuardedOptimizer runs on one process: a rank that replays alone hangs the rest")
        self._inner = optimizer
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._guard = Guard(load_policy(policy), Reporter(log_dir))
        self._recorder = ClosureRecorder(self._guard, optimizer, model, self._scaler)
        self._steps = 0
        self._scaler_is_stepping = False
        self.skipped = False
        """Whether the last step was skipped. Hold back your scheduler when it was."""
        super().__setstate__({})  # the hook tables; `__init__` would take over the parameter groups

    @property
    def incidents(self) -> tuple[Incident, ...]:
        return tuple(self._guard.incidents)

    @property
    def swaps(self) -> tuple[Swap, ...]:
        return self._guard.swaps

    def summary(self) -> str:
        """The table of clean, repaired, observed and skipped steps, by site."""
        return text.summary(self._guard.tally)

    # Read through each time: `load_state_dict` replaces them.
    param_groups = property(lambda self: self._inner.param_groups)
    state = property(lambda self: self._inner.state)
    defaults = property(lambda self: self._inner.defaults)

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)
        self._recorder.distrust_saved_buffers()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._recorder.gradients_cleared = True
        self._inner.zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a GuardedOptimizer cannot be pickled or copied: save its `state_dict()`")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Returns the closure's loss: the repaired one after a repair, the bad one after a skip."""
        if self._scaler_is_stepping:
            return self._inner.step()
        guard, loss = self._guard, None

        def checked() -> Any:
            nonlocal loss
            if closure is None:
                guard.check(self._recorder.step_without_closure(self._steps))
                return None
            step, results = self._recorder.run(closure, self._steps)
            loss = results[0]
            if guard.check(step):
                loss = results[-1]
            return loss

        guard.forget_step()
        guard.begin(self._inner)
        try:
            if closure is None or self._scaler is not None:
                checked()
                self._step_on_present_gradients()
            else:
                self._inner.step(checked)
            self.skipped = False
        except StepSkipped:
            self.skipped = True
        self._steps += 1
        try:
            guard.finish(self)
        finally:
            self._recorder.end_step(had_closure=closure is not None)
        return loss

    def _step_on_present_gradients(self) -> None:
        if self._scaler is None:
            self._inner.step()
            return
        # The scaler is given this wrapper, as the user's own `unscale_` was, or it would unscale twice.
        self._scaler_is_stepping = True
        try:
            self._scaler.step(self)
        finally:
            self._scaler_is_stepping = False
        self._scaler.update()
