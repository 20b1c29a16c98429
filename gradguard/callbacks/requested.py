"""The guard that `gradguard run` gives a Trainer, unless the script has its own."""

from __future__ import annotations

from typing import Any

from gradguard.callbacks.callback import GradGuard, IdleCallback
from gradguard.loops.request import Request
from gradguard.optimizer import GuardedOptimizer


class _RequestedGuard(GradGuard):
    """A `GradGuard` with the request's settings, which leaves the run to a `GuardedOptimizer` if there is one."""

    state_key = "GradGuard"  # so that checkpoints pass between this and the user's own

    def __init__(self, request: Request) -> None:
        super().__init__(request.policy)
        self._log_dir = request.log_dir

    def _is_needed(self, trainer: Any) -> bool:
        return not any(isinstance(optimizer, GuardedOptimizer) for optimizer in trainer.optimizers)


class GradGuardOnRequest(IdleCallback):
    """Adds the guard to a Trainer in `setup`, which is after `configure_callbacks` and before a checkpoint is loaded.

    It has no state itself, since Lightning refuses two stateful callbacks of a kind before either could stand down.
    """

    def __init__(self, request: Request) -> None:
        self._guard = _RequestedGuard(request)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        others = self._others(trainer)
        # Lightning appends to the user's list of callbacks, so one that is used again holds an earlier Trainer's too.
        newest = [callback for callback in others if isinstance(callback, GradGuardOnRequest)][-1]
        if newest is self and not any(isinstance(callback, GradGuard) for callback in others):
            others.insert(others.index(self), self._guard)
            self._guard.setup(trainer, pl_module, stage)
        trainer.callbacks = others

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Take the guard out again if the optimizers, which exist by now, have one of their own."""
        if not self._guard._is_needed(trainer):
            self._guard.teardown(trainer, pl_module, "fit")
            trainer.callbacks = self._others(trainer)

    def _others(self, trainer: Any) -> list[Any]:
        """The trainer's callbacks without the guard. It is a new list, since Lightning is iterating over its own."""
        return [callback for callback in trainer.callbacks if callback is not self._guard]
