"""The guard's part of a trainer's checkpoints."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from gradguard.core.boundary import Boundary, survived
from gradguard.core.guard import Guard
from gradguard.core.history import History
from gradguard.monkeypatch import patched
from gradguard.outputs import checkpoint
from gradguard.records.errors import GuardWarning

_KEY = "GradGuard"
"""In `trainer_state.json`, among the states of callbacks. A trainer passes over one that it has no callback for."""


def resumed_history(trainer: Any) -> History | None:
    """The guard's history in the checkpoint from which the trainer has resumed, if there is one."""
    state = trainer.state.stateful_callbacks.get(_KEY)
    return checkpoint.from_state(state) if state else None


@contextmanager
def kept(
    guard: Guard, trainer: Any, boundary: Boundary, shielded: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Puts the history in each checkpoint, and keeps one of non-finite weights from rotating a good one out."""

    def store() -> None:
        guard.counters.flush()  # so that a resume finds the records of all steps up to here
        trainer.state.stateful_callbacks[_KEY] = checkpoint.to_state(guard.history)

    def save(plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        store()
        if is_spoiled := bool(guard.bad_weights.damage([])):
            message = f"checkpoint-{trainer.state.global_step} holds non-finite weights. Earlier checkpoints are kept."
            warnings.warn(f"GradGuard: {message}", GuardWarning, stacklevel=1)
        keeping_all = patched(trainer.args, "save_total_limit", None) if is_spoiled else nullcontext()
        with shielded(), keeping_all:
            plain(*args, **kwargs)
        step = trainer.state.global_step
        guard.divergence.note_checkpoint(os.path.join(trainer.args.output_dir, f"checkpoint-{step}"), step)
        guard.divergence.forget_checkpoints(lambda path: not os.path.isdir(path))

    with boundary.wrapped_on_all_ranks(trainer, "_save_checkpoint", save):
        try:
            yield
        finally:
            with survived():
                store()  # for a later `save_state`
