"""The adapter to Lightning's manual optimization, where `training_step` steps its optimizers itself.

A bad step is replayed from inside that optimizer's `step`: `training_step` runs again up to the same call, with the
earlier optimizers' steps played back from copies. Then the first pass goes on, with the repaired gradients
and the variables of that replay.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradguard._torch import local_part
from gradguard.callbacks.arguments import Arguments, RecordedArguments, on_batch
from gradguard.callbacks.loop import LightningLoop, Wrapper, logged_step
from gradguard.callbacks.manual_records import (
    Arrival,
    ManualPass,
    TakenStep,
    load_weights,
    repeat_side_effects,
    take_back,
)
from gradguard.callbacks.paused_frames import (
    Variables,
    hand_over,
    loops_over_data,
    stale_variables,
    users_frames,
    variables_of,
)
from gradguard.core.boundary import Boundary, warn_unprotected
from gradguard.core.guard import Guard
from gradguard.core.step import Step
from gradguard.loops.unguarded import BYPASSED, UnguardedUpdates
from gradguard.monkeypatch import patched
from gradguard.ops import all_finite
from gradguard.records.errors import warn_of
from gradguard.records.reasons import Reason
from gradguard.state.gradients import StartingGradients, gradients_of
from gradguard.state.replaying import in_a_replay
from gradguard.state.step_record import Rerun
from gradguard.state.weights import may_act_around_its_closure, parameters_of
from gradguard.tensors import kept

OWN_SCALER = "it cannot replay a GradScaler of your own; use `precision='16-mixed'` instead"

_MAX_WINDOW = 256  # batches, for a loop that never steps
_NO_COPY = Reason(
    "earlier_optimizer",
    "an earlier optimizer had stepped in this batch, and no copy of its weights was kept; from now on one is",
)
_STALE = Reason("stale_values", "its loss was built from values that an earlier optimizer's repair has changed")
_LEFT = Reason("left_training_step", "`training_step` had raised, so it could not go on to step its optimizer")
_MOVED = Reason(
    "optimizer_acted_first",
    "an optimizer changed the weights or the gradients before it called its closure, which a replay would not do",
)


class _Arrived(BaseException):
    """Ends a replay at the step in question, past any `except Exception` of the user's."""


class _Kept(Enum):
    """Which of the other optimizers' gradients stay as the last replay left them."""

    NONE = auto()
    """The step was not repaired, and that replay may have been a rule's trial."""
    MENDED = auto()
    ALL = auto()
    """The repair changed the loss, so the first pass's finite gradients are of another."""


class ManualLoop(LightningLoop):
    goes_on_after_a_skip = True

    def __init__(self, guard: Guard, trainer: Any, boundary: Boundary) -> None:
        super().__init__(guard, trainer, boundary)
        self._unguarded_updates = UnguardedUpdates()
        self._module = trainer.lightning_module
        self._parameters = list(dict.fromkeys(p for each in trainer.optimizers for p in parameters_of(each)))
        self._gradients = StartingGradients([], copy=False)
        self._copies_gradients: bool | None = None
        self._pass: ManualPass | None = None
        self._taken: list[TakenStep] = []
        self._most_steps = 0
        self._obstacle: Reason | None = None
        self._stepping, self._kept = False, _Kept.NONE
        self._closure_is_due = True
        """False while the passes before an optimizer's step are checked, without its closure."""
        self._acted_first: Callable[[], bool] = bool
        self._present: dict[int, Tensor] = {}
        self._at_the_skip: list[tuple[Tensor, Tensor]] = []
        """The weights as this batch's first skip left them. The rest of `training_step` may update a teacher's."""
        self._paused_in_a_data_loop = False
        self._resume: Callable[[list[Tensor]], None] | None = None
        self._scheduled: set[int] = set()
        self._scheduled_before: set[int] = set()

    def _wrappers(self) -> list[Wrapper]:
        strategy = self._trainer.strategy
        return [
            *super()._wrappers(),
            (self._trainer.fit_loop.epoch_loop.manual_optimization, "advance", self._advance),
            (strategy, "backward", self._backward),
            (strategy, "optimizer_step", self._strategy_step),
            # `self.optimizers(use_pl_optimizer=False)` goes past the strategy.
            *((each, "step", partial(self._raw_step, each)) for each in self._trainer.optimizers),
        ]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), ExitStack() as stack:
            # On the class: whatever is set on a scheduler ends up in its `state_dict`.
            for kind in {type(each) for each in self.schedulers()}:
                wrapper = partial(self._boundary.cross, self._schedule, kind.step)
                stack.enter_context(patched(kind, "step", partialmethod(wrapper)))
            yield

    def why_no_replay(self) -> Reason | None:
        if any(each.weights_before is None for each in self._taken):
            return _NO_COPY
        if any(each.acted_around_closure() for each in self._taken) or self._acted_first():
            return _MOVED
        return self._obstacle or super().why_no_replay()

    def _advance(self, plain: Callable[[Arguments], None], kwargs: Arguments) -> None:
        self.chart_step = logged_step(self._trainer)
        if not self._most_steps and self._unguarded_updates.show_now(lambda: self._parameters):
            warn_unprotected(BYPASSED)
        if self._step is None or len(self._arguments) >= _MAX_WINDOW:
            self._begin(self._trainer.optimizers[0], self._parameters)
            self._gradients = StartingGradients(self._parameters, copy=self._copies_gradients is not False)
        assert self._step is not None
        whole, window, arguments, position = self._step, self._step.record, self._record(kwargs), self._position()
        self._pass, self._taken = (first := ManualPass(sys._getframe())), []
        self._scheduled_before, self._scheduled = self._scheduled, set()
        try:
            whole.first_pass(partial(plain, arguments.kwargs), (arguments, position))
        except Exception as error:
            if not self._skips_for(error, whole):
                raise
            stepped = self._trainer.global_step
            position()
            self._trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = stepped
            self._trainer.fit_loop.epoch_loop.manual_optimization._output = {"loss": torch.tensor(torch.nan)}
        finally:
            self._pass, taken, self._taken = None, self._taken, []
            first.outermost = None  # that frame refers to the pass in turn
            at_the_skip, self._at_the_skip = self._at_the_skip, []
        whole.close_pass(first.loss, more_follow=not taken)
        if taken:
            self._most_steps = max(self._most_steps, len(taken))
            self._forget_step()
        if any(each.was_undone for each in taken):
            whole.withdraw_state()
            if whole.withdrew_state:
                self._excuse_users_hooks()
            self._after_batch(window.start, weights_moved=not all(each.was_undone for each in taken))
            self._withdraw_logs(window.start)
            take_back(window.start, at_the_skip, taken, whole.guard.non_finite)
        self._before_batch_end(whole, any(each.was_undone for each in taken))

    def _skips_for(self, error: Exception, whole: Step) -> bool:
        stepped = [each.optimizer for each in self._taken]
        optimizer = next((each for each in self.optimizers() if each not in stepped), self.optimizers()[0])
        step = self._branch(whole, optimizer, self._parameters)
        with self._resumable(self._parameters):
            if not step.absorbs(error):
                return False
        self._excuse_batch_end()
        self._trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        self._obstacle = _LEFT
        try:
            step.take(step.check)
        finally:
            self._obstacle = None
        self._taken.append(TakenStep([], step.start, step.was_undone, optimizer))
        return True

    def _branch(self, whole: Step, optimizer: Optimizer, parameters: list[Tensor] | None = None) -> Step:
        """A skip goes back to the moment at which another optimizer last stepped."""
        return whole.branch(optimizer, parameters, self._taken[-1].state_after if self._taken else None)

    def _position(self) -> Callable[[], None]:
        """A function that puts `global_step` and `toggle_optimizer`'s work back as they are now."""
        progress = self._trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        counts = [(each, each.ready, each.completed) for each in (progress.total, progress.current)]
        flags, state = [each.requires_grad for each in self._parameters], dict(self._module._param_requires_grad_state)

        def restore() -> None:
            for tracker, ready, completed in counts:
                tracker.ready, tracker.completed = ready, completed
            self._module._param_requires_grad_state = dict(state)
            for parameter, flag in zip(self._parameters, flags, strict=True):
                parameter.requires_grad = flag

        return restore

    def _backward(self, plain: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (current := self._pass) is not None:
            if current.losses_are_used:
                current.losses, current.losses_are_used = [], False
            current.losses.append(local_part(loss.detach()))
        return plain(loss, *args, **kwargs)

    def _strategy_step(
        self, plain: Callable[..., Any], optimizer: Optimizer, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        has_closure = getattr(closure, "__name__", "") != "do_nothing_closure"
        return self._step_of(
            optimizer, closure if has_closure else None, lambda c: plain(optimizer, c or closure, *args, **kwargs)
        )

    def _raw_step(self, optimizer: Optimizer, plain: Callable[..., Any], closure: Any = None, **kwargs: Any) -> Any:
        return self._step_of(optimizer, closure, lambda c: plain(closure=c, **kwargs) if c else plain(**kwargs))

    def _step_of(self, optimizer: Optimizer, closure: Any, take: Callable[[Any], Any]) -> Any:
        current, whole = self._pass, self._step
        if in_a_replay() and current is not None:
            return self._play_back(current, closure)
        if current is None or whole is None or self._stepping:
            return take(closure)
        if hasattr(optimizer, "found_inf"):  # which a scaler sets around a fused optimizer's step
            warn_unprotected(OWN_SCALER)
            self._forget_step()
            return take(closure)
        step = self._branch(whole, optimizer)
        self.hands_over_closure = closure is not None
        is_own = self.hands_over_closure and may_act_around_its_closure(optimizer)
        # SAM is given the gradient of one pass, and moves the weights by it for another.
        self._closure_is_due = not (is_own and current.losses and not current.losses_are_used)
        self.repeats_passes |= not self._closure_is_due

        def checked(closure: Any) -> Any:
            if is_own and not step.times_checked:
                self._acted_first = arrival.changes_so_far()
            result = closure() if closure else None
            self._obstacle = _MOVED if step.times_checked else None
            self._check(step, current)
            return result

        def update() -> Any:
            if not self._closure_is_due:
                self._obstacle = None
                self._check(step, current)
            return take(partial(self._boundary.cross, checked, closure)) if closure else take(checked(None))

        arrival = Arrival(step.parameters if is_own else [], self.state.edited_weights)
        is_last = self._most_steps and len(self._taken) + 1 >= max(self._most_steps, len(self._trainer.optimizers))
        before = None if is_last else [(each, local_part(each.detach()).clone()) for each in step.parameters]
        found = None if is_last else step.record.python.now()
        self._stepping, current.innermost = True, sys._getframe(1)
        try:
            result = step.take(update)
        finally:
            acted = self._acted_first if step.times_checked <= 1 else lambda: True
            self._stepping, self._closure_is_due, self._acted_first = False, True, bool
            current.innermost = None
        if step.was_undone and not self._at_the_skip:
            self._at_the_skip = [(each, kept(local_part(each.detach()))) for each in self._module.parameters()]
        taken = TakenStep(before, step.record.snapshot(), step.was_undone, optimizer, acted)
        if found is not None:
            streams = self.state.streams(step.record.libraries)
            taken.side_effects = partial(repeat_side_effects, found, found.again(may_wait=False), streams)
        self._taken.append(taken)
        return result

    def _check(self, step: Step, current: ManualPass) -> None:
        if (survived := self._gradients.survive_in(step.parameters)) is not None:
            self._copies_gradients = bool(self._copies_gradients) or survived
        shares_a_backward = current.losses_are_used
        step.note_loss(current.loss)
        current.losses_are_used = True
        if current.has_failed_values and shares_a_backward:  # then the repair has given this optimizer its gradient too
            self._hand_over(current, step.optimizer)
        # A gradient that is not finite gets a repair of its own. A finite one would be taken as it is.
        elif current.has_failed_values and (gradients := gradients_of(step.parameters)) and all_finite(gradients):
            step.refuse(_STALE)
        with self._resumable(step.parameters):
            repaired = step.check()
            self._kept = _Kept.MENDED if repaired else _Kept.NONE
            for old, new in zip(current.losses, self._pass.losses, strict=False) if repaired and self._pass else ():
                self._kept = self._kept if old.equal(new) else _Kept.ALL
                old.data.copy_(new)  # a closure returns it
            if repaired and self._pass:
                self._hand_over(current, step.optimizer, self._pass.variables)

    def _hand_over(self, first: ManualPass, repaired: Optimizer, replayed: Variables | None = None) -> None:
        stepped = {repaired, *(each.optimizer for each in self._taken)}
        untrained = {p for each in self.optimizers() if each not in stepped for p in parameters_of(each)}
        try:
            if replayed is not None:
                first.stale = stale_variables(replayed, first.frames)
            first.stale = hand_over(first.stale, first.frames, untrained)
        except Exception as error:
            first.hand_over_failed = True
            warn_of(repr(error))

    @contextmanager
    def _resumable(self, own: list[Tensor]) -> Iterator[None]:
        """Leave the paused first pass as it was, whatever replays have run, but for the gradients that they mended."""
        current, self._resume, self._kept = self._pass, None, _Kept.NONE
        try:
            yield
        finally:
            if self._resume is not None:
                self._resume(own)
            self._pass, self._present = current, {}

    def _pause(self) -> None:
        """Before the first replay."""
        self._paused_in_a_data_loop = self._pass is not None and any(map(loops_over_data, self._pass.frames))
        weights = list(dict.fromkeys([*self._module.parameters(), *self._parameters]))
        unsaved = [each for each in weights if each not in self.state.edited_weights]
        self._present = present = {id(each): local_part(each.detach()).clone() for each in weights}
        gradients, position = [(each, each.grad) for each in self._parameters], self._position()

        def resume(own: list[Tensor]) -> None:
            position()
            load_weights((each, present[id(each)]) for each in unsaved)
            settled = set(map(id, own))
            for parameter, first in gradients:
                is_stale = self._kept is _Kept.ALL or (
                    self._kept is _Kept.MENDED and not all_finite([local_part(first)])
                )
                was_mended = is_stale and all_finite([local_part(parameter.grad)])
                if id(parameter) not in settled and not (was_mended and parameter.grad is not None):
                    parameter.grad = first

        self._resume = resume

    def rerun(self, record: tuple[RecordedArguments, Callable[[], None]], sync: bool) -> Rerun:
        arguments, position = record
        if self._resume is None:
            self._pause()
        if arguments is self._arguments[0]:
            self._gradients.restore()
            for taken in reversed(self._taken):
                load_weights(taken.weights_before or ())
        position()
        kwargs, batch = self._copy_of(arguments)
        run = partial(self._as_it_came, arguments, partial(self._rerun, kwargs, sync))
        if self._paused_in_a_data_loop:
            return Rerun(run, batch)
        return Rerun(run, batch, partial(on_batch, run, kwargs, self._logged.weigh_by))

    def _rerun(self, kwargs: Arguments, sync: bool) -> Tensor | None:
        self._pass = current = ManualPass(sys._getframe())
        strategy, profiler = self._trainer.strategy, self._trainer.profiler
        with ExitStack() as stack, torch.enable_grad(), suppress(_Arrived):
            stack.callback(setattr, current, "outermost", None)
            # With unused parameters DDP would remember those of a local pass, and fail on the next.
            if not sync and not getattr(strategy.model, "find_unused_parameters", True):
                stack.enter_context(strategy.block_backward_sync())
            for name in ("start", "stop"):  # the paused pass has its sections open
                stack.enter_context(patched(profiler, name, lambda section: None))
            stack.enter_context(self._trainer.precision_plugin.train_step_context())
            self._module.training_step(*kwargs.values())
        return current.loss

    def _play_back(self, current: ManualPass, closure: Any) -> Any:
        has_arrived = current.steps == len(self._taken)
        result = closure() if closure and (self._closure_is_due or not has_arrived) else None
        if has_arrived:
            current.variables = variables_of(users_frames(sys._getframe(1), current.outermost))
            raise _Arrived
        taken, current.steps, current.losses_are_used = self._taken[current.steps], current.steps + 1, True
        later = next((each for each in self._taken[current.steps :] if each.optimizer is taken.optimizer), None)
        moved = parameters_of(taken.optimizer)
        load_weights((later.weights_before or ()) if later else ((each, self._present[id(each)]) for each in moved))
        taken.state_after.restore()
        taken.side_effects()
        for parameter in moved if taken.was_undone else ():
            parameter.grad = None
        return result

    def _schedule(self, plain: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        """Holds a per-step scheduler back after a skip. One that steps on the last batch only is per epoch."""
        if self._pass is not None and any(each is scheduler for each in self.schedulers()):
            if in_a_replay():
                return None
            self._scheduled.add(id(scheduler))
            is_per_step = id(scheduler) in self._scheduled_before or not self._trainer.is_last_batch
            own = [each for each in self._taken if each.optimizer is scheduler.optimizer]
            if is_per_step and own and own[-1].was_undone:
                return None
        return plain(scheduler, *args, **kwargs)
