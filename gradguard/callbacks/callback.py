"""The callback of `Trainer(callbacks=[GradGuard()])`. It starts and ends a guard for each `fit`.

The steps themselves are guarded by a `LightningLoop`, which it installs on the trainer.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch
import pytorch_lightning

from gradguard.callbacks import spawn
from gradguard.callbacks.automatic import AutomaticLoop
from gradguard.callbacks.loop import LightningLoop, callbacks_of_kind, logged_step
from gradguard.callbacks.manual import ManualLoop
from gradguard.callbacks.support import why_unsupported
from gradguard.callbacks.swa import SwaLoop
from gradguard.callbacks.sweep import Sweep, recorder_in
from gradguard.core.boundary import Boundary, survived, warn_unprotected
from gradguard.core.guard import Guard
from gradguard.core.history import History
from gradguard.diagnosis.batch_indices import BatchIndices
from gradguard.loops.request import claim
from gradguard.loops.start import Run, start
from gradguard.outputs import checkpoint
from gradguard.outputs.log_folder import log_folder
from gradguard.outputs.summary import RunSummary
from gradguard.policy import PolicyLike, load_policy


class IdleCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback of both namespaces, which costs a training batch nothing."""

    # Lightning passes over a hook that is not callable. Calling the empty ones was a third of the guard's cost.
    on_train_batch_start = on_train_batch_end = on_before_zero_grad = None  # type: ignore[assignment]
    on_before_backward = on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]


class GradGuard(IdleCallback, RunSummary):  # type: ignore[misc]
    """Finds the op behind a non-finite gradient, swaps it and replays the step, or else skips the step.

    Args:
        policy: A `Policy`, a mapping, a YAML path or a preset's name.
    """

    _log_dir: str | None = None
    _fitting: ExitStack | None = None
    """From `setup` on: what is to be undone when `fit` ends."""
    _loop: LightningLoop | None = None
    _batch_indices: BatchIndices | None = None
    _patches: ExitStack | None = None
    """The loop's patches. They come off before `fit` ends if the guard fails, and for a tuner's trial."""
    _boundary = Boundary()
    """Each `fit` has one of its own."""

    def __init__(self, policy: PolicyLike = None) -> None:
        self.policy = load_policy(policy)
        self._history = History()
        self._address = spawn.expect_results(self)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to a running `fit`. A spawned worker gets the address for its results."""
        idle = dict.fromkeys(["_fitting", "_loop", "_patches", "_batch_indices"])
        own = {name: value for name, value in vars(self).items() if name != "_boundary"}
        return {**own, "_address": spawn.expect_results(self), **idle}

    def state_dict(self) -> dict[str, Any]:
        with survived():
            if self._loop is not None:
                self._loop.flush()
            return checkpoint.to_state(self._history)
        return {}  # the weights are saved all the same

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._loop is None:  # a tuner that restores its checkpoint in the middle of `fit` must not end the record
            self._history = checkpoint.from_state(state_dict)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self._fitting is None:
            fitting = self._begin_fit()
            self._boundary.run(self._listen, trainer, fitting)

    def _begin_fit(self) -> ExitStack:
        self._fitting = ExitStack()
        self._boundary = Boundary(self._take_patches_off)
        return self._fitting

    def _listen(self, trainer: Any, fitting: ExitStack) -> None:
        """Put on what must be in place before the guard can start."""
        fitting.enter_context(self._boundary.wrapped(trainer.fit_loop, "run", partial(self._run, trainer)))
        # Not later: `configure_optimizers` can start the loader.
        self._batch_indices = BatchIndices(trainer.accumulate_grad_batches)
        fitting.enter_context(self._batch_indices.listening())

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._boundary.run(self._takes_on, trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Start the guard. Not earlier: some strategies restore a checkpoint after `on_fit_start`."""
        if self._fitting is None:  # another callback has added this one since `setup`
            self._begin_fit()
        if self._loop is None:
            self._boundary.run_on_all_ranks(self._start, trainer, self._fitting)

    def _start(self, trainer: Any, fitting: ExitStack) -> None:
        if why_unsupported(trainer):  # of which `_takes_on` warns
            return
        run = Run(
            self.policy,
            trainer.lightning_module,
            self._history,
            log_folder(self._log_dir or trainer.log_dir),
            together=trainer.world_size > 1,
            first_step=logged_step(trainer),
            batch_indices=self._batch_indices,
        )
        start(run, self._boundary, partial(self._install, trainer, fitting))

    def _install(self, trainer: Any, fitting: ExitStack, guard: Guard) -> None:
        self._loop = self._loop_for(guard, trainer)
        fitting.callback(guard.counters.close)
        fitting.enter_context(self._loop.protecting_checkpoints())
        self._patches = fitting.enter_context(ExitStack())
        self._patches.enter_context(self._loop.installed())
        spawn.send_results(trainer, self._address, self._history)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._boundary.run(claim, *trainer.optimizers)  # a fine-tuning schedule may have made new ones

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._boundary.call_the_roll()
            self._boundary.run(self._loop.conclude)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._stand_down()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stand_down(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stand_down()

    def _stand_down(self, error: BaseException | None = None) -> None:
        """End the run's records and take all patches off. Several hooks call it, and only the first has work to do."""
        fitting = self._fitting or ExitStack()
        loop = self._loop
        self._fitting = self._loop = self._patches = self._batch_indices = None
        with survived(), fitting:
            if loop is not None:
                loop.end(error)

    def _take_patches_off(self) -> None:
        if self._patches is not None:
            self._patches.close()

    def _is_needed(self, trainer: Any) -> bool:
        """Whether this callback is to guard the run. The one that `gradguard run` adds may leave that to another."""
        return True

    def _takes_on(self, trainer: Any) -> bool:
        """Whether it will protect the run. If it should and cannot, it says so."""
        if not self._is_needed(trainer):
            return False
        if reason := why_unsupported(trainer):
            warn_unprotected(reason)
        claim(*trainer.optimizers)
        return reason is None

    def _run(self, trainer: Any, plain: Callable[[], None]) -> None:
        """Run the fit loop, for the run itself or for a tuner's trial.

        Lightning's tuners take the callbacks away for their trials, so only the fit loop itself tells of one.
        """
        if self not in trainer.callbacks:
            return self._run_trial(trainer, plain)
        try:
            plain()
        except BaseException as error:
            if self not in trainer.callbacks:  # a trial has raised, and no hook will be called again
                self._stand_down(error)
            raise

    def _run_trial(self, trainer: Any, plain: Callable[[], None]) -> None:
        """Run a tuner's trial, which is no part of the run.

        A sweep of learning rates gets a guard of its own. One of batch sizes has no result that a NaN could spoil.
        """
        with ExitStack() as stack:
            loop = self._loop
            patches = self._patches
            if loop is not None and patches is not None:
                patches.close()
                stack.callback(lambda: patches.enter_context(loop.installed()))
            if self._takes_on(trainer) and recorder_in(trainer) is not None:
                sweep = Sweep(trainer, self.policy, self._history, self._boundary)
                stack.enter_context(sweep.running(self._loop_for(sweep.guard, trainer), self._boundary))
            plain()

    def _loop_for(self, guard: Guard, trainer: Any) -> LightningLoop:
        if not trainer.lightning_module.automatic_optimization:
            return ManualLoop(guard, trainer, self._boundary)
        kind = SwaLoop if callbacks_of_kind(trainer, "StochasticWeightAveraging") else AutomaticLoop
        return kind(guard, trainer, self._boundary)
