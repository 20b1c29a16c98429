"""The adapter to Lightning's automatic optimization.

Callback hooks cannot do this job: the closure runs inside `optimizer.step`, so a replay has to happen before the
closure returns, and a skip has to get out of `step`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradguard.callbacks.arguments import Arguments, RecordedArguments, on_batch
from gradguard.callbacks.loop import LightningLoop, Wrapper
from gradguard.core.boundary import Boundary
from gradguard.core.guard import Guard
from gradguard.core.step import Step
from gradguard.outputs.reproducer.file import modules_of
from gradguard.state.step_record import Rerun


class _Closure:
    """Stands in for Lightning's closure, and hands back the result of whichever pass counts."""

    __slots__ = (
        "arguments",
        "before_batch_end",
        "boundary",
        "counted",
        "first",
        "index",
        "latest_replay",
        "more_follow",
        "step",
    )

    def __init__(self, step: Step, arguments: RecordedArguments, index: int, first: Any, boundary: Boundary) -> None:
        self.boundary = boundary
        self.step = step
        self.arguments = arguments
        self.index = index
        self.more_follow = False
        """Whether later batches accumulate into the same step."""
        self.before_batch_end: Callable[[Step], object] = bool
        self.first = first
        """Lightning's own closure, for the first pass. Each replay gets a new one."""
        self.latest_replay = first
        self.counted = first
        """The closure whose result Lightning is given."""

    def __call__(self) -> Any:
        self.counted = self.first
        return self.boundary.cross(self._checked, self.first)

    def _checked(self, run: Callable[[], Any]) -> Any:
        """Run the batch, and check the step if this is its last. Returns the loss of the pass that counts."""
        step = self.step
        loss = step.run(run, self, self.more_follow)
        if not self.more_follow and step.check():
            self.counted = self.latest_replay
            return self.counted._result.loss
        if self.more_follow:
            self.before_batch_end(step)
        return loss

    def consume_result(self) -> Any:
        return self.counted.consume_result()


class AutomaticLoop(LightningLoop):
    """Guards the steps that Lightning takes itself, by wrapping the closure that it gives the optimizer."""

    hands_over_closure = True
    # `trainer.global_step`, less eight calls.
    number = property(attrgetter("_loop.optim_progress.optimizer.step.total.completed"))

    def __init__(self, guard: Guard, trainer: Any, boundary: Boundary) -> None:
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        super().__init__(guard, trainer, boundary)
        self._first_settings = self._settings()
        self._held = ExitStack()
        """The patch that holds schedulers back after a skip."""
        self._withdrawn: set[str] = set()
        """The names that had been logged when the step was skipped, before it was undone."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), self._held:
            yield

    def _settings(self) -> dict[tuple[str, str], Any]:
        """The modules' public numbers, flags and strings, by the module's path and the attribute's name."""
        return {
            (path, name): value
            for path, module in modules_of(self._trainer.lightning_module)
            for name, value in vars(module).items()
            if type(value) in (bool, int, float, str) and name[0] != "_"
        }

    def _wrappers(self) -> list[Wrapper]:
        return [
            *super()._wrappers(),
            (self._loop, "_make_closure", self._make_closure),
            (self._loop, "_optimizer_step", self._optimizer_step),
        ]

    def recipe(self) -> dict[str, Any] | None:
        if any("batch" not in arguments.kwargs for arguments in self._arguments):
            return None
        return {
            "loop": "lightning",
            "arguments": [list(arguments.kwargs.values())[1:] for arguments in self._arguments],
            "accumulate": self._trainer.accumulate_grad_batches,
            "precision": self._trainer.precision,
            "epoch": self._trainer.current_epoch,
            "limits": {"max_epochs": self._trainer.max_epochs, "max_steps": self._trainer.max_steps},
            "learning_rates": [float(group.get("lr", 0)) for group in self._trainer.optimizers[0].param_groups],
            # Only those that training has changed: the rest are for the constructor, which the user may edit.
            "settings": [
                [*key, value] for key, value in self._settings().items() if self._first_settings.get(key) != value
            ],
            "hyperparameters": dict(self._trainer.lightning_module.hparams_initial),
        }

    def rerun(self, record: _Closure, sync: bool) -> Rerun:
        """Ready a batch with a new closure of Lightning's, which clears the gradients by itself."""
        kwargs, batch = self._copy_of(record.arguments)
        closure = record.latest_replay = self._make_plain(kwargs, record.step.optimizer, record.index)
        block = getattr(self._trainer.strategy, "block_backward_sync", None)

        def run() -> Any:
            with block() if record.more_follow and block else nullcontext():
                return self._as_it_came(record.arguments, closure)

        return Rerun(run, batch, partial(on_batch, run, kwargs, self._logged.weigh_by))

    def withhold(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        super().withhold(optimizer, parameters)
        self._loop.optim_progress.optimizer.step.increment_completed()  # `global_step` moves on
        self._withdrawn = self._logged.names()

    def bystanders(self, record: _Closure) -> list[tuple[object, str]]:
        methods = super().bystanders(record)
        if record.first._zero_grad_fn is not None:
            methods.append((record.first, "_zero_grad_fn"))
        return methods

    def give_nan(self, record: _Closure, loss: Tensor) -> None:
        record.first._result = self._loop.output_result_cls(loss)
        self._excuse_batch_end()

    def _make_closure(self, plain: Callable[..., Any], kwargs: Arguments, optimizer: Optimizer, index: int) -> Any:
        """Record a batch and wrap its closure. The first batch of a window begins the step."""
        step = self._step
        window_size = self._trainer.accumulate_grad_batches
        if step is None or index % window_size == 0:
            step = self._begin(optimizer)
        arguments = self._record(kwargs)
        self._make_plain = plain
        closure = _Closure(step, arguments, index, plain(arguments.kwargs, optimizer, index), self._boundary)
        if window_size > 1:
            closure.more_follow = self._trainer.fit_loop._should_accumulate()
            closure.before_batch_end = self._before_batch_end
        return closure

    def _optimizer_step(self, plain: Callable[..., None], index: int, closure: _Closure) -> None:
        """Take the step. If it is undone, have the rest of the batch log nothing and move no per-step scheduler."""
        step = closure.step
        try:
            step.take(plain, index, closure)
        finally:
            self._forget_step()
            step.release_batches()  # they and the closures refer to each other, and hold the batches
            if step.was_undone:
                if step.withdrew_state:
                    self._excuse_users_hooks()
                self._after_batch(step.start)
                self._wrap(self._held, self._trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._hold)
                self._logged.withdraw(self._withdrawn, self._published)
                self._withdrawn = set()
        if self._hooks_state is not None:
            self._before_batch_end(step, step.was_undone)

    def _hold(self, plain: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        """Update schedulers, but keep the per-step ones back for the rest of this batch."""
        if interval != "step":
            plain(interval, update_plateau_schedulers=update_plateau_schedulers)
        elif update_plateau_schedulers:  # the later of the two calls
            self._held.close()
