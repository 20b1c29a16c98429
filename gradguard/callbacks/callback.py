"""`Trainer(callbacks=[GradGuard()])`."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any

import lightning.pytorch
import pytorch_lightning

from gradguard.callbacks.training_loop import GuardedLoop
from gradguard.guard import Guard
from gradguard.incident import GuardWarning, Incident, Swap
from gradguard.policy import PolicyLike, load_policy
from gradguard.report import text
from gradguard.report.reporter import Reporter


class GradGuard(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Finds the op behind a non-finite gradient, swaps it and replays the step, or else skips the step.

    Args:
        policy: A `Policy`, a mapping, a YAML path or a preset's name.
    """

    def __init__(self, policy: PolicyLike = None) -> None:
        self._reporter = Reporter(None)
        self._guard = Guard(load_policy(policy), self._reporter)
        self._patches: ExitStack | None = None

    @property
    def incidents(self) -> tuple[Incident, ...]:
        return tuple(self._guard.incidents)

    @property
    def swaps(self) -> tuple[Swap, ...]:
        return self._guard.swaps

    def summary(self) -> str:
        """The table of clean, repaired, observed and skipped steps, by site."""
        return text.summary(self._guard.tally)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        guards = [callback for callback in trainer.callbacks if isinstance(callback, GradGuard)]
        if len(guards) > 1:
            raise ValueError(f"a Trainer takes one GradGuard, got {len(guards)}")
        if reason := _unsupported(trainer, pl_module):
            warnings.warn(f"GradGuard is NOT protecting this run: {reason}.", GuardWarning, stacklevel=1)
            return
        self._reporter = self._guard.reporter = Reporter(trainer.log_dir)
        self._patches = ExitStack()
        self._patches.enter_context(GuardedLoop(self._guard, trainer).installed())

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._stand_down(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stand_down(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stand_down(trainer)

    def _stand_down(self, trainer: Any) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = None
            self._guard.forget_step()
            self._reporter.conclude(trainer.global_step, self._guard.tally)


def _unsupported(trainer: Any, module: Any) -> str | None:
    if trainer.world_size > 1:
        return "it supports one process, and this run has several"
    if not module.automatic_optimization:
        return "it does not support manual optimization"
    if trainer.strategy.handles_gradient_accumulation or "FSDP" in type(trainer.strategy).__name__:
        return f"it does not support {type(trainer.strategy).__name__}"
    return None
