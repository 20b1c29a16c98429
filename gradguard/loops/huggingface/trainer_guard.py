"""What lasts from one `train()` of a protected trainer to the next, and what is put on the trainer for each."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from gradguard import _torch
from gradguard.core.boundary import Boundary, survived, warn_unprotected
from gradguard.core.guard import Guard
from gradguard.core.history import History
from gradguard.diagnosis.batch_indices import BatchIndices
from gradguard.loops.huggingface import checkpoints
from gradguard.loops.huggingface.loop import TrainerLoop
from gradguard.loops.huggingface.support import why_unsupported
from gradguard.loops.request import claim
from gradguard.loops.start import Run, start
from gradguard.monkeypatch import wrapped
from gradguard.outputs.log_folder import log_folder
from gradguard.outputs.summary import RunSummary
from gradguard.policy import PolicyLike, load_policy

_NOT_UPLOADED = "_local"  # `push_to_hub` uploads all of `output_dir` but checkpoints and names with an underscore first


class TrainerGuard(RunSummary):
    """What `protect` returns. Its record runs on from one `train()` to the next."""

    def __init__(self, policy: PolicyLike = None, log_dir: str | None = None) -> None:
        self.policy = load_policy(policy)
        self._log_dir = log_dir
        self._history = History()

    def _train(self, trainer: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the trainer's loop, and start a guard once its callbacks have been told that training begins."""
        with ExitStack() as running, ExitStack() as patches:
            boundary = Boundary(patches.close)

            def begin(tell_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                control = tell_callbacks(*args, **kwargs)
                # Outside the boundary, since a checkpoint that cannot be read is for the user to hear of.
                self._history = checkpoints.resumed_history(trainer) or self._history
                boundary.run_on_all_ranks(self._start, trainer, boundary, running, patches)
                return control

            running.enter_context(wrapped(trainer.callback_handler, "on_train_begin", begin))
            return plain(*args, **kwargs)

    def _start(self, trainer: Any, boundary: Boundary, running: ExitStack, patches: ExitStack) -> None:
        """Start the guard of one `train()`, whose model and optimizer are prepared by now.

        `running` ends with the run, and `patches` sooner if the guard fails.
        """
        if isinstance(trainer.optimizer, Optimizer):
            claim(trainer.optimizer)  # even if unsupported: as a plain loop it would fare no better
        if reason := why_unsupported(trainer):
            return warn_unprotected(reason)
        self._history.is_compiled |= _torch.has_compiled_parts(trainer.model_wrapped)
        batch_indices = BatchIndices(trainer.args.gradient_accumulation_steps)

        def install(guard: Guard) -> None:
            def end(_: object, error: BaseException | None, __: object) -> None:
                with survived():
                    guard.counters.end(error)
                    guard.counters.close()

            patches.enter_context(batch_indices.listening())
            loop = TrainerLoop(guard, trainer, boundary)
            running.push(end)
            patches.enter_context(loop.installed())
            running.enter_context(boundary.wrapped_on_all_ranks(trainer, "_finalize_training", loop.finalize))
            running.enter_context(checkpoints.kept(guard, trainer, boundary, loop.shielded))

        run = Run(
            self.policy,
            trainer.model,
            self._history,
            _log_folder_of(trainer.args, self._log_dir),
            together=trainer.args.world_size > 1,
            first_step=trainer.state.global_step,
            batch_indices=batch_indices,
        )
        start(run, boundary, install)


def _log_folder_of(args: Any, log_dir: str | None) -> Path:
    """The folder for the logs. It is never one that `push_to_hub` would publish, which any trainer may be asked to."""
    folder = log_folder(log_dir or args.output_dir)
    uploaded = log_folder(args.output_dir).parent
    if not folder.is_relative_to(uploaded):
        return folder
    inside = folder.relative_to(uploaded)
    return folder if inside.parts[0].startswith("_") else uploaded / _NOT_UPLOADED / inside
