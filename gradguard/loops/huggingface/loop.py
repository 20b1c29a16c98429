"""The adapter to the training loop of Hugging Face's `Trainer`. All patches are on the one trainer's objects.

A callback can neither replay nor skip, and sees the gradients only after clipping has spread a NaN to them all. So a
step is checked as its last `training_step` returns, and taken or withheld when the trainer calls `optimizer.step`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradguard.core.boundary import Boundary, StepSkipped, warn_unprotected
from gradguard.core.guard import Guard
from gradguard.core.loop import Loop
from gradguard.core.step import Step
from gradguard.loops.huggingface import recipes
from gradguard.loops.huggingface.item_count import ItemCount
from gradguard.loops.huggingface.microbatches import GeneratedBatch, TrainerBatch, TrainingStep, generates_its_batches
from gradguard.loops.huggingface.tallies import RunningTotals, SavedMetrics
from gradguard.loops.request import claim
from gradguard.monkeypatch import patched
from gradguard.records.errors import GuardWarning
from gradguard.records.reasons import Reason
from gradguard.state.gradients import StartingGradients, gradients_of
from gradguard.state.step_record import BatchIsFixed, ModelState, Rerun, Runner
from gradguard.state.weights import parameters_of

_HOSTS = ("args", "control", "data_collator", "optimizer", "state", "train_dataset")

_THREADS = Reason(
    "data_parallel",
    "DataParallel runs the model in other threads, where no replay can follow it; launch with `torchrun`",
)
_OWN_LOOP = "the trainer took its steps without calling `training_step` and then `optimizer.step`"
_STEPS_EARLY = Reason("steps_early", "`training_step` steps the optimizer itself, before the gradients can be checked")


class TrainerLoop(Loop):
    """Guards the steps of one `train()`.

    A step begins with its first `training_step`, is checked at the end of its last, and ends in `optimizer.step`.
    """

    def __init__(self, guard: Guard, trainer: Any, boundary: Boundary) -> None:
        self._guard = guard
        self._trainer = trainer
        self._boundary = boundary
        self._first_number = self.number
        self.state = ModelState(trainer.model, lambda: [SavedMetrics(trainer)])
        self.state.finder.surroundings.hosts_for = partial(_hosts_of, trainer)
        self.roots = trainer, trainer.compute_loss_func
        hooks = (callback.on_substep_end for callback in trainer.callback_handler.callbacks)
        self.runs_hooks_between_batches = any(
            not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks
        )
        scaler = trainer.accelerator.scaler
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._new_batch: Callable[..., TrainerBatch] = TrainerBatch
        if generates_its_batches(trainer):
            self._new_batch = partial(GeneratedBatch, state=self.state)
        self._items = ItemCount(trainer, guard.context.ranks)
        self._wrapper: Optimizer | None = None
        """The trainer's optimizer, which is Accelerate's wrapper around `_optimizer`."""
        self._step: Step | None = None
        self._microbatches: list[TrainerBatch] = []
        self._copies_batches: bool | None = None
        """Whether steps may edit their batches. Copies are made until the first step has shown that."""
        self._is_running = False
        """Whether the trainer is inside `training_step`."""
        self._is_checked = False
        self._is_refused = False
        """Whether the check has skipped the step, whose update the trainer is still going to ask for."""
        self._has_stepped = False
        self._while_optimizer_lasts = ExitStack()
        self._until_next_step = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Patch the trainer, so that its steps are guarded."""
        with (
            self._guard.preinstalled(),
            self._while_optimizer_lasts,
            self._until_next_step,
            self._boundary.wrapped(self._trainer, "get_batch_samples", self._items.fetch),
            self._boundary.wrapped(self._trainer, "training_step", self._training_step),
            self._boundary.wrapped(self._trainer, "evaluate", self._evaluate),
        ):
            self._follow_optimizer()
            yield

    @property
    def number(self) -> int:  # type: ignore[override]
        return self._trainer.state.global_step

    def optimizers(self) -> list[Optimizer]:
        return [self._optimizer]

    def companions(self) -> list[Any]:
        """The scheduler, and the models that callbacks keep, such as an average of the weights."""
        trainer = self._trainer
        held = (value for callback in trainer.callback_handler.callbacks for value in vars(callback).values())
        models = {value for value in held if isinstance(value, nn.Module)} - {trainer.model, trainer.model_wrapped}
        return [trainer.lr_scheduler, *models]

    def batches(self) -> list[Any]:
        return [microbatch.recorded.batch for microbatch in self._microbatches]

    def why_no_replay(self) -> Reason | None:
        if self._trainer.args.n_gpu > 1:
            return _THREADS
        reasons = [self._why_no_replay, *(microbatch.why_no_replay() for microbatch in self._microbatches)]
        return next(filter(None, reasons), None)

    def recipe(self) -> dict[str, Any] | None:
        return None if self._adds_to_gradients else recipes.recipe_for(self._trainer, self._microbatches)

    def rerun(self, record: TrainerBatch, sync: bool) -> Rerun:
        if record is self._microbatches[0]:
            self._starting_gradients.restore()
        batch = record.recorded.fresh_copy()
        run = partial(record.run_again, items=self._items.of(record))

        def on(changed: Any) -> Runner:
            if refusal := self._items.refusal(self._microbatches):
                raise BatchIsFixed(refusal)
            return partial(run, changed)

        return Rerun(partial(run, batch), batch, on)

    def recount(self, batches: list[Any]) -> None:
        self._items.renew(batches, self._microbatches)

    def shielded(self) -> AbstractContextManager[None]:
        """Hide the buffers that the open step has spoiled, from an evaluation or a checkpoint."""
        return self._step.shielded() if self._step else nullcontext()

    def _follow_optimizer(self) -> None:
        """Wrap the `step` of the trainer's present optimizer. A callback may give the trainer a new one."""
        from accelerate.optimizer import AcceleratedOptimizer

        self._while_optimizer_lasts.close()
        self._wrapper = self._optimizer = self._trainer.optimizer
        claim(self._optimizer)
        self._while_optimizer_lasts.enter_context(self._boundary.wrapped(self._wrapper, "step", self._optimizer_step))
        while isinstance(self._optimizer, AcceleratedOptimizer):
            self._optimizer = self._optimizer.optimizer  # the one that the scaler knows
        optimized = set(parameters_of(self._optimizer))
        self._unoptimized = [parameter for parameter in self._trainer.model.parameters() if parameter not in optimized]

    def _begin(self) -> Step:
        """Make the step, before its first batch."""
        self._until_next_step.close()
        if self._trainer.optimizer is not self._wrapper:
            self._follow_optimizer()
        if callable(to_training_weights := getattr(self._wrapper, "train", None)):
            to_training_weights()  # a schedule-free optimizer would do so inside the pass, where it would be undone
        parameters = parameters_of(self._optimizer)
        # Clipping spreads a NaN from any gradient of the model's, whether or not the optimizer uses that one.
        if clipped := [parameter for parameter in self._unoptimized if parameter.requires_grad]:
            parameters = list(dict.fromkeys([*parameters, *clipped]))
        step = self._step = Step(self._guard, self, self._optimizer, parameters)
        self._adds_to_gradients = bool(gradients_of(step.parameters))
        self._starting_gradients = StartingGradients(step.parameters, copy=True)
        self._totals = RunningTotals(self._trainer)
        self._microbatches = []
        self._why_no_replay: Reason | None = None
        self._is_checked = self._is_refused = False
        return step

    def _training_step(self, plain: TrainingStep, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Record and run a batch, and check the step if this is its last."""
        if self._is_running:  # a subclass that calls it again for parts of its batch
            return plain(model, inputs, num_items_in_batch)
        step = self._begin() if self._step is None or self._is_checked else self._step
        copy = self._copies_batches is not False
        record = self._new_batch(self._trainer, plain, model, inputs, num_items_in_batch, copy)
        self._microbatches.append(record)
        self._is_running = True
        earlier_logs = len(self._trainer.state.log_history)
        try:
            run = partial(record.run, inputs, record.items)
            loss = step.run(run, record, not record.is_last).to(self._trainer.args.device)
            self._totals.logs += self._trainer.state.log_history[earlier_logs:]
            if record.is_last:
                return self._checked(step, loss)
        finally:
            self._is_running = False
        return loss

    def _checked(self, step: Step, loss: Tensor) -> Tensor | None:
        """Check the step. Returns the last batch's loss, from whichever pass counts."""
        try:
            if step.check():
                *earlier, last = step.record.losses
                # The trainer has added up the first pass's earlier losses already.
                self._totals.count_instead(replayed for replayed in earlier if replayed is not None)
                self._totals.log_instead([logs for batch in self._microbatches for logs in batch.replayed_logs])
                return last
        except StepSkipped:
            self._is_refused = True
            for name in ("_clip_grad_norm", "_get_grad_norm"):  # so that no norm is logged
                self._until_next_step.enter_context(patched(self._trainer, name, lambda *_, **__: None))
        finally:
            self._is_checked = True
        return loss

    def _optimizer_step(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Take the checked step, or withhold it and keep it out of the trainer's sums and its schedule."""
        step = self._step
        if step is None or not self._is_checked:
            if self._is_running and self._why_no_replay is None:
                self._why_no_replay = _STEPS_EARLY
                warn_unprotected(_STEPS_EARLY.text)
            return plain(*args, **kwargs)
        try:
            if self._is_refused:
                return step.take(lambda: None)
            return step.take(partial(plain, *args, **kwargs))
        finally:
            was_edited = any(microbatch.recorded.was_edited() for microbatch in self._microbatches)
            self._copies_batches = self._copies_batches or self.state.finder.surroundings.may_write_unseen or was_edited
            self._step = None
            self._microbatches = []
            self._has_stepped = True
            self._items.forget()
            if step.was_undone:
                self._totals.withdraw_step()
                for optimizer in self._trainer.accelerator._optimizers:  # as after an overflow, the scheduler is held
                    self._until_next_step.enter_context(patched(optimizer, "_is_overflow", True))

    def _evaluate(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.shielded():
            return plain(*args, **kwargs)

    def finalize(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Audit the weights as the run ends, before the best model is loaded, which a rollback would overwrite."""
        if self.number > self._first_number and not self._has_stepped:
            warnings.warn(f"GradGuard did NOT protect this run: {_OWN_LOOP}.", GuardWarning, stacklevel=1)
        self._guard.conclude(self)
        return plain(*args, **kwargs)


def _hosts_of(trainer: Any, names: frozenset[str]) -> Iterator[Any]:
    """The trainer's objects on which a step whose code has these names may keep state."""
    hosts = (getattr(trainer, name, None) for name in _HOSTS if name in names)
    return (host for host in hosts if hasattr(host, "__dict__"))
