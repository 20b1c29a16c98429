"""The adapter to Lightning's private training loop.

Callback hooks cannot do this job: the closure runs inside `optimizer.step`, so a replay has to happen before the
closure returns, and a skip has to get out of `step`. All patches are on the one trainer's own objects.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradguard.callbacks.logged_values import LoggedValues
from gradguard.guard import Guard, StepSkipped
from gradguard.patching import patched
from gradguard.state.batches import RecordedBatch, named_tensors
from gradguard.state.snapshots import SavedAttributes, SavedBuffer
from gradguard.state.weights import parameters_of
from gradguard.state.window import ModelState, Rerun, Window
from gradguard.step import Step

_EDITED = "the step edited its batch in place, so it could not be replayed; from now on batches are copied first"
_ITERATOR = "`training_step` takes `dataloader_iter`, so a replay would read the next batch"


class _Closure:
    """Stands in for Lightning's closure, and hands back the result of whichever pass counts."""

    def __init__(self, run: Callable[[_Closure], Any], first: Any) -> None:
        self._run = run
        self.first = self.latest_replay = self.counted = first

    def __call__(self) -> Any:
        return self._run(self)

    def consume_result(self) -> Any:
        return self.counted.consume_result()


class GuardedLoop:
    def __init__(self, guard: Guard, trainer: Any) -> None:
        self._guard, self._trainer = guard, trainer
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._plain_closure = self._loop._make_closure
        self._logged = LoggedValues(trainer)
        self._window: Window | None = None
        self._batches: list[RecordedBatch | None] = []
        self._published: list[dict[str, Any]] = []
        self._closure_calls = 0
        self._skipped: Window | None = None
        self._copies_batches: bool | None = None  # unknown until a step has shown whether it edits its batch

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(patched(self._loop, "_make_closure", self._make_closure))
            for owner, name, wrapper in (
                (self._loop, "_optimizer_step", self._optimizer_step),
                (self._trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._update_schedulers),
                (self._trainer._logger_connector, "on_batch_end", self._on_batch_end),
            ):
                stack.enter_context(patched(owner, name, partial(wrapper, getattr(owner, name))))
            yield

    @cached_property
    def _state(self) -> ModelState:
        return ModelState(self._trainer.lightning_module, self._logged.save)

    def _make_closure(self, kwargs: OrderedDict[str, Any], optimizer: Optimizer, batch_idx: int) -> _Closure:
        self._skipped = None
        if self._window is None or batch_idx % self._trainer.accumulate_grad_batches == 0:
            self._guard.forget_step()
            self._window, self._batches, self._published = Window(self._state), [], self._logged.published()
        batch = RecordedBatch(kwargs["batch"], self._copies_batches is not False) if "batch" in kwargs else None
        self._batches.append(batch)
        self._closure_calls = 0
        run = partial(self._run, kwargs, optimizer, batch_idx, batch)
        return _Closure(run, self._plain_closure(kwargs, optimizer, batch_idx))

    def _run(
        self, kwargs: Any, optimizer: Optimizer, batch_idx: int, batch: RecordedBatch | None, closure: _Closure
    ) -> Any:
        self._closure_calls += 1
        window = self._window if self._window and self._closure_calls == 1 else Window(self._state)
        parameters, accumulating = parameters_of(optimizer), self._trainer.fit_loop._should_accumulate()

        def prepare() -> Rerun:
            assert batch is not None
            copy = batch.fresh_copy()
            self._logged.weigh_by(copy)
            closure.latest_replay = self._plain_closure(OrderedDict(kwargs, batch=copy), optimizer, batch_idx)
            return Rerun(closure.latest_replay, list(named_tensors(copy)))

        closure.counted = closure.first
        loss = window.run(lambda: self._guard.run(closure.first, window.state.model, parameters), prepare, accumulating)
        if accumulating:
            return loss
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        step = Step(self._trainer.global_step, window, parameters, scaler, self._obstacle, self._inputs)
        if self._guard.check(step):
            closure.counted = closure.latest_replay
            return closure.counted._result.loss
        return loss

    def _inputs(self) -> list[tuple[str, Tensor]]:
        return [named for batch in self._batches if batch for named in batch.tensors]

    def _obstacle(self) -> str | None:
        if None in self._batches:
            return _ITERATOR
        return None if all(batch and batch.intact for batch in self._batches) else _EDITED

    def _optimizer_step(self, plain: Callable[..., None], batch_idx: int, closure: _Closure) -> None:
        optimizer, window = self._trainer.optimizers[0], self._window
        progress = self._loop.optim_progress.optimizer.step
        self._guard.begin(optimizer)
        try:
            plain(batch_idx, closure)
        except StepSkipped:
            progress.increment_completed()  # `global_step` moves on
            self._skipped = window
        self._copies_batches = bool(self._copies_batches) or any(batch and batch.edited for batch in self._batches)
        self._window, self._batches = None, []
        names = self._logged.names() if self._skipped else set()
        try:
            self._guard.finish(optimizer)
        finally:
            if self._skipped:
                self._logged.withdraw(names, self._published)

    def _update_schedulers(self, plain: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not self._skipped:
            plain(interval, update_plateau_schedulers=update_plateau_schedulers)

    def _on_batch_end(self, plain: Callable[[], None]) -> None:
        """`on_train_batch_end` hooks have just seen the skipped batch, and may have logged or counted it."""
        if self._skipped and self._trainer.training:
            names = self._logged.names()
            for piece in self._skipped.start.pieces:
                if not isinstance(piece, SavedBuffer | SavedAttributes):
                    piece.restore()
            self._logged.withdraw(names, self._published)
        plain()
