"""What the adapters to Lightning's two private training loops share. All patches are on the one trainer's objects."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gradguard.callbacks.arguments import Arguments, RecordedArguments
from gradguard.callbacks.batch_end import HooksState, has_users_hook
from gradguard.callbacks.checkpoints import CheckpointProtection
from gradguard.callbacks.logged_values import LoggedValues
from gradguard.core.boundary import Boundary
from gradguard.core.guard import Guard
from gradguard.core.loop import Loop
from gradguard.core.step import Step
from gradguard.records.errors import GuardWarning
from gradguard.records.reasons import Reason
from gradguard.state.edited_weights import SavedWeight
from gradguard.state.python.code import UserCode
from gradguard.state.snapshots import Saved, SavedBuffer, Snapshot
from gradguard.state.step_record import ModelState
from gradguard.state.structure import Structure

Wrapper = tuple[object, str, Callable[..., Any]]
"""An owner, a method's name, and a function that gets the plain method and then its arguments."""


class LightningLoop(Loop):
    """The base of `AutomaticLoop` and `ManualLoop`.

    It records batches for replays, and keeps a bad one out of the logs, validation, checkpoints and the user's hooks.
    """

    def __init__(self, guard: Guard, trainer: Any, boundary: Boundary) -> None:
        self._guard = guard
        self._trainer = trainer
        self._boundary = boundary
        self._logged = LoggedValues(trainer)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._intervenes = not guard.context.policy.only_observes
        has_end_hook = has_users_hook(trainer, "on_train_batch_end")
        self.runs_hooks_between_batches = has_end_hook or has_users_hook(trainer, "on_train_batch_start")
        self._hooks_state = HooksState() if self._intervenes and has_end_hook else None

        self._step: Step | None = None
        """The step whose accumulation window is open."""
        self._arguments: list[RecordedArguments] = []
        """Of each batch in that window."""
        self._published: list[dict[str, Any]] = []
        """The logged values that were on show when it opened."""
        self._logs_before_hooks: list[Saved] = []
        """The state of `self.log` before the `on_train_batch_start` hooks of its first batch."""

        self._hooks_log: bool | None = None
        """Whether those hooks log anything. None until the first step."""
        self._copies_batches: bool | None = None
        """Whether steps may edit their batches. Copies are made until the first step has shown that."""

        # Patches that healthy steps do without.
        self._until_batch_end = ExitStack()
        self._while_hooks_log = ExitStack()

    def _wrappers(self) -> list[Wrapper]:
        """The methods to wrap for as long as the loop is installed."""
        return [(self._trainer.fit_loop.epoch_loop.val_loop, "run", self._validate)]

    @contextmanager
    def protecting_checkpoints(self) -> Iterator[None]:
        """Keep checkpoints of non-finite weights from replacing good ones.

        It is apart from `installed`, since other ranks wait for this one's answer even after its guard has failed.
        """
        protection = CheckpointProtection(self._guard, self._trainer, self._shielded)
        with ExitStack() as stack:
            stack.enter_context(self._boundary.wrapped_on_all_ranks(self._trainer, "save_checkpoint", protection.save))
            self._wrap(stack, self._trainer.strategy, "remove_checkpoint", protection.remove)
            for callback in callbacks_of_kind(self._trainer, "ModelCheckpoint"):
                self._wrap(stack, callback, "_link_checkpoint", protection.link)
            yield

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Patch the trainer, so that its steps are guarded."""
        with ExitStack() as stack:
            stack.enter_context(self._guard.preinstalled())
            stack.enter_context(self._until_batch_end)
            stack.enter_context(self._while_hooks_log)
            if self._hooks_log is not False:
                connector = self._trainer._logger_connector
                self._wrap(self._while_hooks_log, connector, "on_batch_start", self._on_batch_start)
            for wrapper in self._wrappers():
                self._wrap(stack, *wrapper)
            yield

    def _wrap(self, stack: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Route a method through the boundary to `wrapper`, until `stack` is closed."""
        stack.enter_context(self._boundary.wrapped(owner, name, wrapper))

    def bystanders(self, record: Any) -> list[tuple[object, str]]:
        return [(self._trainer.fit_loop.epoch_loop._results, "log")]

    def why_no_replay(self) -> Reason | None:
        for arguments in self._arguments:
            for batch in arguments.records:
                if reason := batch.why_no_replay():
                    return reason
        return None

    def batches(self) -> list[Any]:
        return [arguments.batch for arguments in self._arguments]

    def optimizers(self) -> list[Optimizer]:
        return list(self._trainer.optimizers)

    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def companions(self) -> list[Any]:
        """The schedulers, and the models that callbacks keep, such as an average of the weights."""
        held = (value for callback in self._trainer.callbacks for value in vars(callback).values())
        models = [value for value in held if isinstance(value, nn.Module)]
        return [*self.schedulers(), *(model for model in models if model is not self._trainer.lightning_module)]

    def flush(self) -> None:
        """Write out pending records. Call before a checkpoint, so that a resume finds those of all steps up to it."""
        self._guard.counters.flush()

    def end(self, error: BaseException | None) -> None:
        """Record that the run has ended, and by what error if any."""
        self._guard.counters.end(error)

    def conclude(self) -> None:
        """Audit the weights that the last steps have left. May raise `TrainingHalted`."""
        if self._trainer.optimizers:
            self._guard.conclude(self)

    @cached_property
    def state(self) -> ModelState:  # type: ignore[override]
        """Where steps keep state: the module, its logged values, and the user's own callbacks and data module."""
        trainer = self._trainer
        state = ModelState(trainer.lightning_module, self._logged.save)
        code = state.finder.code
        code.adopt(trainer.lightning_module)
        users_own = [owner for owner in (*trainer.callbacks, trainer.datamodule) if code.defines(type(owner))]
        state.finder.surroundings.callbacks = users_own
        state.finder.surroundings.hosts_for = partial(_hosts_of, trainer)
        self.roots = [owner for owner in users_own if _has_a_hook_in_the_pass(owner, code)]
        return state

    @property
    def number(self) -> int:  # type: ignore[override]
        return self._trainer.global_step

    def _begin(self, optimizer: Optimizer, parameters: list[Tensor] | None = None) -> Step:
        """Open an accumulation window, and make its step."""
        self._step = Step(self._guard, self, optimizer, parameters)
        self._arguments = []
        self._published = self._logged.published()
        if self._hooks_log is None:
            self._hooks_log = self._logged.has_values_from("on_train_batch_start")
            if not self._hooks_log:
                self._logs_before_hooks = []
                self._while_hooks_log.close()
        return self._step

    def _record(self, kwargs: Arguments) -> RecordedArguments:
        """Add a batch to the window, before its first pass."""
        arguments = RecordedArguments(kwargs, copy=self._copies_batches is not False)
        if self.goes_on_after_a_skip or self._trainer.accumulate_grad_batches > 1:  # a later batch may follow
            arguments.progress = [vars(counter).copy() for counter in self._batch_counters()]
        self._arguments.append(arguments)
        return arguments

    def _batch_counters(self) -> list[Any]:
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        return [progress, progress.total, progress.current]

    def _as_it_came(self, arguments: RecordedArguments, run: Callable[[], Any]) -> Any:
        """Replay a batch with the Trainer's count of batches as it was then, which a warm-up may read."""
        with ExitStack() as stack:
            for counter, values in zip(self._batch_counters(), arguments.progress, strict=False):
                stack.callback(vars(counter).update, vars(counter).copy())
                vars(counter).update(values)
            return run()

    def _copy_of(self, arguments: RecordedArguments) -> tuple[Arguments, Any]:
        """Arguments for a replay and the batch in them, which `self.log` is told is the current one."""
        kwargs, batch = arguments.fresh_copy()
        if "batch" in kwargs:
            self._logged.weigh_by(batch)
        return kwargs, batch

    def _forget_step(self) -> None:
        """Close the window, and learn from it whether later batches need copies."""
        self._copies_batches = self._copies_batches or self.state.finder.surroundings.may_write_unseen
        for arguments in self._arguments:
            for batch in arguments.records:
                self._copies_batches = self._copies_batches or batch.was_edited()
        self._step = None
        self._arguments = []

    def _excuse_batch_end(self) -> None:
        """Ignore a `KeyError` of this batch's `on_train_batch_end` hooks: a batch that raised has only a NaN loss."""
        for owner in (self._trainer.lightning_module, *self._trainer.callbacks):
            if callable(owner.on_train_batch_end):
                self._wrap(self._until_batch_end, owner, "on_train_batch_end", _excused)
        self._after_batch(None)

    def _excuse_users_hooks(self) -> None:
        """Turn an error of the user's `on_train_batch_end` hooks into a warning, for this batch.

        A skip has taken back what `training_step` left on the module, which a hook may count on finding.
        """
        for owner in (self._trainer.lightning_module, *self.state.finder.surroundings.callbacks):
            if callable(getattr(owner, "on_train_batch_end", None)):
                self._wrap(self._until_batch_end, owner, "on_train_batch_end", _excused_with_a_warning)

    def _after_batch(self, undone: Snapshot | None, weights_moved: bool = False) -> None:
        """Have the rest of this batch leave no trace. `undone` is the start of its window, once its step is undone."""
        if undone is not None and not weights_moved:
            for averaging in callbacks_of_kind(self._trainer, "WeightAveraging"):
                averaging._latest_update_step = self._trainer.global_step  # or it counts the same weights again
        connector = self._trainer._logger_connector
        self._wrap(self._until_batch_end, connector, "on_batch_end", partial(self._on_batch_end, undone))

    def _before_batch_end(self, step: Step, was_undone: bool = False) -> None:
        """See to it that the user's `on_train_batch_end` hooks keep nothing of a bad batch. Call after each batch."""
        if (state := self._hooks_state) is None:
            return
        state.take_back_bad_starts()
        is_open = self._step is not None  # so nothing has been checked yet
        looks_bad = is_open and step.looks_bad()
        if was_undone or looks_bad:
            state.save(self.state.finder)
        if looks_bad:
            self._until_batch_end.enter_context(step.shielded())
            self._after_batch(None)
        elif state.is_saved and not is_open:
            self._until_batch_end.callback(state.take_back_bad_values)
            self._after_batch(None)

    def _shielded(self) -> AbstractContextManager[None]:
        """Hide the buffers that the open window has spoiled, unless the policy only observes."""
        return self._step.shielded() if self._step and self._intervenes else nullcontext()

    def _validate(self, plain: Callable[[], Any]) -> Any:
        """Run a validation, which may come in the middle of a window."""
        with self._shielded():
            return plain()

    def _withdraw_logs(self, start: Snapshot) -> None:
        """Take back what was logged or added to metrics since `start`, and leave the rest of that snapshot alone."""
        names = self._logged.names()
        for piece in start.pieces:
            if not isinstance(piece, SavedBuffer | SavedWeight | Structure):
                piece.restore()
        for piece in self._logs_before_hooks:
            piece.restore()
        self._logged.withdraw(names, self._published)

    def _on_batch_start(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Save the logged values before the `on_train_batch_start` hooks, which run before the window opens."""
        if self._step is None and self._trainer.training:
            self._logs_before_hooks = list(self._logged.save())
        plain(*args, **kwargs)

    def _on_batch_end(self, undone: Snapshot | None, plain: Callable[[], None]) -> None:
        """End this batch's patches. If it was skipped, withdraw what `on_train_batch_end` hooks logged or counted."""
        self._until_batch_end.close()
        if undone is not None:
            self._withdraw_logs(undone)
        plain()


def logged_step(trainer: Any) -> int:
    """Where Lightning's loggers draw this batch. It counts a batch once, however many optimizers step in it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def callbacks_of_kind(trainer: Any, name: str) -> list[Any]:
    """The trainer's callbacks of a class. By name, since each namespace has its own, and an old release may lack it."""
    return [callback for callback in trainer.callbacks if any(kind.__name__ == name for kind in type(callback).__mro__)]


def _hosts_of(trainer: Any, names: frozenset[str]) -> Iterator[Any]:
    """Lightning's objects on which a step whose code has these names may keep state."""
    if "trainer" in names:
        yield trainer
    if "optimizers" in names:
        yield from trainer.optimizers
    if "train_dataloader" in names and (loaders := trainer.fit_loop._combined_loader) is not None:
        yield from (loader for loader in loaders.flattened if isinstance(loader, DataLoader))


def _has_a_hook_in_the_pass(callback: Any, code: UserCode) -> bool:
    """Whether it has a hook of the user's that runs inside the closure, and so in replays too."""
    names = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
    hooks = (getattr(callback, name, None) for name in names)
    return any(callable(hook) and code.defines(hook) for hook in hooks)


def _excused_with_a_warning(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        hook(*args, **kwargs)
    except (LookupError, AttributeError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        message = f"GradGuard took back what a skipped batch wrote, and `on_train_batch_end` then raised {error!r}."
        warnings.warn(message, GuardWarning, stacklevel=1)


def _excused(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with suppress(KeyError):
        hook(*args, **kwargs)
