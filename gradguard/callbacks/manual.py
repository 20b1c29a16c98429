"""The adapter to Lightning's manual optimization, where `training_step` steps its optimizers itself.

A step must be checked in the middle of the user's function, and a replay can only start that function from the top.
So a batch takes this course:

1. `_advance` runs the first pass. One `Step`, the "whole", records the batches since an optimizer last stepped.
2. Each `optimizer.step()` comes to `_step_of`, which branches a `Step` for that optimizer off the whole.
3. `_check` checks it. A healthy step is taken and noted as a `TakenStep`, and the pass goes on.
4. At a bad step the first pass waits there (`Pause`), while `rerun` runs `training_step` again. In a replay no
   optimizer steps: `_play_back` repeats this batch's earlier steps from copies, and ends the replay at the bad one.
5. The first pass goes on. After a repair it has that replay's gradients, losses and variables (`_adopt`).
6. After a skip it goes on too, so what it writes is taken back only once it has returned (`_undo_batch`).

If a NaN makes the first pass raise, nothing is left that could go on, and `_skips_for` ends its step.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradguard._torch import has_step_pre_hooks, local_part
from gradguard.callbacks.arguments import Arguments, RecordedArguments, on_batch
from gradguard.callbacks.loop import LightningLoop, Wrapper, logged_step
from gradguard.callbacks.manual_effects import Effects
from gradguard.callbacks.manual_pause import FromReplay, Pause, save_position
from gradguard.callbacks.manual_records import (
    Arrival,
    ManualPass,
    TakenStep,
    load_weights,
    take_back,
)
from gradguard.callbacks.paused_frames import Variables, hand_over, stale_variables, users_frames, variables_of
from gradguard.core.boundary import Boundary, warn_unprotected
from gradguard.core.guard import Guard
from gradguard.core.step import Step
from gradguard.loops.unguarded import BYPASSED, UnguardedUpdates
from gradguard.monkeypatch import patched
from gradguard.ops import all_finite
from gradguard.records.errors import warn_of
from gradguard.records.reasons import Reason
from gradguard.state.edited_weights import SavedWeight
from gradguard.state.gradients import StartingGradients, gradients_of
from gradguard.state.python.finder import Depth
from gradguard.state.replaying import in_a_replay
from gradguard.state.snapshots import Snapshot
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
_KEPT_A_BAD_VALUE = Reason(
    "bad_value_before_a_repair",
    "it recorded a non-finite value before an earlier optimizer's repair, and a replay could not put that right",
)
_LEFT = Reason("left_training_step", "`training_step` had raised, so it could not go on to step its optimizer")
_MOVED = Reason(
    "optimizer_acted_first",
    "an optimizer changed the weights or the gradients before it called its closure, which a replay would not do",
)


class _Arrived(BaseException):
    """Ends a replay at the step in question, past any `except Exception` of the user's."""


class ManualLoop(LightningLoop):
    """Guards each optimizer step that `training_step` takes. It is in one of four states:

    - between batches: `_pass` is None, and optimizers and schedulers step unguarded;
    - in a first pass: `_pass` is that pass;
    - in an optimizer's step of a first pass: `_is_stepping` as well;
    - in a replay: `in_a_replay()`, `_pass` is the replay, and `_pause` holds what the first pass needs to go on.
    """

    goes_on_after_a_skip = True

    def __init__(self, guard: Guard, trainer: Any, boundary: Boundary) -> None:
        super().__init__(guard, trainer, boundary)
        self._module = trainer.lightning_module
        optimized = (parameter for optimizer in trainer.optimizers for parameter in parameters_of(optimizer))
        self._parameters = list(dict.fromkeys(optimized))

        # What the run has shown so far.
        self._unguarded_updates = UnguardedUpdates()
        self._most_steps = 0
        """The most optimizer steps that one batch has taken."""
        self._copies_gradients: bool | None = None
        """Whether passes add to the gradients that a window starts with. Copies are made until that is known."""

        # Of the running window and batch.
        self._starting_gradients = StartingGradients([], copy=False)
        self._pass: ManualPass | None = None
        self._taken: list[TakenStep] = []
        """This batch's optimizer steps that are over, skipped ones included."""
        self._weights_at_skip: list[tuple[Tensor, Tensor]] = []
        """The weights as this batch's first skip left them. The rest of `training_step` may update a teacher's."""
        self._scheduled: set[int] = set()
        """The schedulers that this batch has called, by `id`."""
        self._scheduled_before: set[int] = set()
        """Those that the batch before called."""

        # Of the optimizer step that is being taken.
        self._is_stepping = False
        self._why_no_replay: Reason | None = None
        self._closure_is_due = True
        """False while the passes before an optimizer's step are checked, without its closure."""
        self._acted_first: Callable[[], bool] = bool
        """Says whether the optimizer changed weights or gradients before its closure. It may wait for the device."""
        self._before_closure: Callable[[], object] = bool
        """Repeats what the optimizer's hooks did before it called its closure."""
        self._pause: Pause | None = None
        """None until the check's first replay."""
        self._from_replay = FromReplay.NONE

    def _wrappers(self) -> list[Wrapper]:
        strategy = self._trainer.strategy
        return [
            *super()._wrappers(),
            (self._trainer.fit_loop.epoch_loop.manual_optimization, "advance", self._advance),
            (strategy, "backward", self._backward),
            (strategy, "optimizer_step", self._strategy_step),
            # `self.optimizers(use_pl_optimizer=False)` goes past the strategy.
            *((optimizer, "step", partial(self._raw_step, optimizer)) for optimizer in self._trainer.optimizers),
        ]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), ExitStack() as stack:
            # On the class: whatever is set on a scheduler ends up in its `state_dict`.
            for kind in {type(scheduler) for scheduler in self.schedulers()}:
                wrapper = partial(self._boundary.cross, self._schedule, kind.step)
                stack.enter_context(patched(kind, "step", partialmethod(wrapper)))
            yield

    # A batch: `training_step` from its start to its end.

    def _advance(self, plain: Callable[[Arguments], None], kwargs: Arguments) -> None:
        """Run a batch's first pass, inside which its optimizers step."""
        self.chart_step = logged_step(self._trainer)
        if not self._most_steps and self._unguarded_updates.show_now(lambda: self._parameters):
            warn_unprotected(BYPASSED)
        if self._step is None or len(self._arguments) >= _MAX_WINDOW:
            self._begin(self._trainer.optimizers[0], self._parameters)
            self._starting_gradients = StartingGradients(self._parameters, copy=self._copies_gradients is not False)
        assert self._step is not None
        whole = self._step
        start = whole.record.start
        arguments = self._record(kwargs)
        restore_position = save_position(self._trainer, self._module, self._parameters)
        first = self._pass = ManualPass(sys._getframe())
        self._taken = []
        self._scheduled_before = self._scheduled
        self._scheduled = set()

        try:
            whole.first_pass(partial(plain, arguments.kwargs), (arguments, restore_position))
        except Exception as error:
            if not self._skips_for(error, whole):
                raise
            self._finish_raised_batch(restore_position)
        finally:
            self._pass = None
            first.outermost = None  # that frame refers to the pass in turn
            taken = self._taken
            self._taken = []
            weights_at_skip = self._weights_at_skip
            self._weights_at_skip = []

        whole.close_pass(first.loss, more_follow=not taken)
        if taken:  # a batch in which no optimizer steps leaves the window open
            self._most_steps = max(self._most_steps, len(taken))
            self._forget_step()
        was_undone = any(step.was_undone for step in taken)
        if was_undone:
            self._undo_batch(whole, start, taken, weights_at_skip)
        self._before_batch_end(whole, was_undone)

    def _skips_for(self, error: Exception, whole: Step) -> bool:
        """If a NaN has made the first pass raise, end the step of the optimizer that was next. Returns whether so."""
        stepped = [taken.optimizer for taken in self._taken]
        yet_to_step = (optimizer for optimizer in self.optimizers() if optimizer not in stepped)
        optimizer = next(yet_to_step, self.optimizers()[0])
        step = self._branch(whole, optimizer, self._parameters)
        with self._resumable(self._parameters):
            if not step.absorbs(error):
                return False
        self._excuse_batch_end()
        self._trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        self._why_no_replay = _LEFT
        try:
            step.take(step.check)
        finally:
            self._why_no_replay = None
        self._taken.append(TakenStep([], step.start, step.was_undone, optimizer))
        return True

    def _finish_raised_batch(self, restore_position: Callable[[], None]) -> None:
        """Leave Lightning as if `training_step` had returned a NaN: no optimizer toggled, and the steps counted."""
        manual_optimization = self._trainer.fit_loop.epoch_loop.manual_optimization
        stepped = self._trainer.global_step
        restore_position()
        manual_optimization.optim_step_progress.total.completed = stepped
        manual_optimization._output = {"loss": torch.tensor(torch.nan)}

    def _undo_batch(
        self, whole: Step, start: Snapshot, taken: list[TakenStep], weights_at_skip: list[tuple[Tensor, Tensor]]
    ) -> None:
        """Take back what a batch with a skipped step has written and logged. `start` is that of its window."""
        whole.withdraw_state()
        if whole.withdrew_state:
            self._excuse_users_hooks()
        self._after_batch(start, weights_moved=not all(step.was_undone for step in taken))
        self._withdraw_logs(start)
        take_back(start, weights_at_skip, taken, whole.guard.non_finite)

    def _backward(self, plain: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Note the loss of each `manual_backward`, since `training_step` need not return any."""
        if (current := self._pass) is not None:
            if current.losses_are_used:
                current.losses = []
                current.losses_are_used = False
            current.losses.append(local_part(loss.detach()))
        return plain(loss, *args, **kwargs)

    def _schedule(self, plain: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        """Hold a scheduler back in a replay, and a per-step one after a skip of its optimizer's step."""
        if self._pass is not None and any(known is scheduler for known in self.schedulers()):
            if in_a_replay():
                return None
            self._scheduled.add(id(scheduler))
            # One that steps on the last batch only is per epoch.
            is_per_step = id(scheduler) in self._scheduled_before or not self._trainer.is_last_batch
            own_steps = [taken for taken in self._taken if taken.optimizer is scheduler.optimizer]
            if is_per_step and own_steps and own_steps[-1].was_undone:
                return None
        return plain(scheduler, *args, **kwargs)

    # An optimizer's step, which `training_step` reaches in one of two ways.

    def _strategy_step(
        self, plain: Callable[..., Any], optimizer: Optimizer, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The step of Lightning's wrapper, which gives a stand-in where the user has given no closure."""

        def take(checked: Any) -> Any:
            return plain(optimizer, checked or closure, *args, **kwargs)

        has_closure = getattr(closure, "__name__", "") != "do_nothing_closure"
        return self._step_of(optimizer, closure if has_closure else None, take)

    def _raw_step(self, optimizer: Optimizer, plain: Callable[..., Any], closure: Any = None, **kwargs: Any) -> Any:
        """The step of the optimizer itself."""

        def take(checked: Any) -> Any:
            return plain(closure=checked, **kwargs) if checked else plain(**kwargs)

        return self._step_of(optimizer, closure, take)

    def _step_of(self, optimizer: Optimizer, closure: Any, take: Callable[[Any], Any]) -> Any:
        """Check and take one optimizer step. `take` is the unguarded step, and gets a closure or None."""
        current = self._pass
        whole = self._step
        if in_a_replay() and current is not None:
            return self._play_back(current, closure)
        if current is None or whole is None or self._is_stepping:  # the strategy's step calls the raw one in turn
            return take(closure)
        if hasattr(optimizer, "found_inf"):  # which a scaler sets around a fused optimizer's step
            warn_unprotected(OWN_SCALER)
            self._forget_step()
            return take(closure)

        step = self._branch(whole, optimizer)
        self.hands_over_closure = closure is not None
        may_act_first = self.hands_over_closure and may_act_around_its_closure(optimizer)
        # SAM is given the gradient of one pass, and moves the weights by it for another.
        has_new_gradients = current.losses and not current.losses_are_used
        self._closure_is_due = not (may_act_first and has_new_gradients)
        self.repeats_passes |= not self._closure_is_due

        def checked(closure: Any) -> Any:
            if may_act_first and not step.times_checked:
                self._acted_first = arrival.changes_so_far()
            result = None
            if closure:
                if effects:
                    self._before_closure = effects.so_far(step.record.snapshot())
                result = closure()
                if effects:
                    effects.start_over()  # a replay runs the closure too
            self._why_no_replay = _MOVED if step.times_checked else None
            was_repaired = self._check(step, current)
            if effects and was_repaired and not step.is_repaired_only_in_replays:
                effects.start_over()  # a replay has the new swaps
            return result

        def update() -> Any:
            if not self._closure_is_due:
                self._why_no_replay = None
                self._check(step, current)
            if closure:
                return take(partial(self._boundary.cross, checked, closure))
            checked(None)
            return take(None)

        arrival = Arrival(step.parameters if may_act_first else [], self.state.edited_weights)
        # Only a later step of the batch would play this one back, so the last one is spared the copies.
        is_last = self._most_steps and len(self._taken) + 1 >= max(self._most_steps, len(self._trainer.optimizers))
        weights_before = None
        effects = None
        if not is_last:
            weights_before = [(weight, local_part(weight.detach()).clone()) for weight in step.parameters]
        if not is_last or (closure and has_step_pre_hooks(optimizer)):
            effects = Effects(step.record)

        self._is_stepping = True
        current.innermost = sys._getframe(1)
        try:
            result = step.take(update)
        finally:
            ran_several_passes = step.times_checked > 1
            acted_around_closure = (lambda: True) if ran_several_passes else self._acted_first
            before_closure = self._before_closure
            self._before_closure = bool
            self._is_stepping = False
            self._closure_is_due = True
            self._acted_first = bool
            current.innermost = None

        if step.was_undone and not self._weights_at_skip:
            weights = self._module.parameters()
            self._weights_at_skip = [(weight, kept(local_part(weight.detach()))) for weight in weights]
        taken = TakenStep(weights_before, step.record.snapshot(), step.was_undone, optimizer, acted_around_closure)
        if effects:
            taken.before_closure = before_closure
            taken.after_closure = effects.so_far(taken.state_after)
            taken.streams = self.state.streams(step.record.libraries)
            if step.is_repaired_only_in_replays:
                taken.kept_a_bad_value = bool(step.record.python.spoiled_now()) or not self._logged.are_finite()
        self._taken.append(taken)
        return result

    def _branch(self, whole: Step, optimizer: Optimizer, parameters: list[Tensor] | None = None) -> Step:
        """The `Step` of one optimizer. A skip goes back to the moment at which another optimizer last stepped."""
        return whole.branch(optimizer, parameters, self._taken[-1].state_after if self._taken else None)

    def _check(self, step: Step, first: ManualPass) -> bool:
        """Check the gradients that the first pass has made so far. It returns and raises as `Step.check` does."""
        if (survived := self._starting_gradients.survive_in(step.parameters)) is not None:
            self._copies_gradients = bool(self._copies_gradients) or survived
        shares_a_backward = first.losses_are_used
        step.note_loss(first.loss)
        first.losses_are_used = True

        if first.has_failed_values:
            if shares_a_backward:  # then the repair has given this optimizer its gradient too
                self._hand_over(first, step.optimizer)
            elif (gradients := gradients_of(step.parameters)) and all_finite(gradients):
                # A gradient that is not finite gets a repair of its own. A finite one would be taken as it is.
                step.refuse(_STALE)

        with self._resumable(step.parameters):
            was_repaired = step.check()
            self._from_replay = FromReplay.MENDED if was_repaired else FromReplay.NONE
            if was_repaired and self._pass:
                self._adopt(first, self._pass, step.optimizer)
        return was_repaired

    def _adopt(self, first: ManualPass, replay: ManualPass, repaired: Optimizer) -> None:
        """Give the first pass the losses and the variables of the replay that has repaired it."""
        for old, new in zip(first.losses, replay.losses, strict=False):
            if not old.equal(new):
                self._from_replay = FromReplay.ALL
            old.data.copy_(new)  # in place, since a closure returns it
        self._hand_over(first, repaired, replay.variables)

    def _hand_over(self, first: ManualPass, repaired: Optimizer, replayed: Variables | None = None) -> None:
        """Rebind the first pass's stale variables. With no `replayed`, those that an earlier call had to leave."""
        stepped = {repaired, *(taken.optimizer for taken in self._taken)}
        untrained = {
            parameter
            for optimizer in self.optimizers()
            if optimizer not in stepped
            for parameter in parameters_of(optimizer)
        }
        try:
            if replayed is not None:
                first.stale = stale_variables(replayed, first.frames, self._kept_objects())
            first.stale = hand_over(first.stale, first.frames, untrained)
        except Exception as error:
            first.hand_over_failed = True
            warn_of(repr(error))

    def _kept_objects(self) -> list[Any]:
        """The buffers, and the containers, tensors and objects of the Python state."""
        pieces = self.state.finder.snapshot(self.roots, Depth.THOROUGH).found
        return [*self._module.buffers(), *(piece.owner for piece in pieces)]

    # Replays, which run while the first pass waits inside that step.

    def why_no_replay(self) -> Reason | None:
        if any(taken.weights_before is None for taken in self._taken):
            return _NO_COPY
        if any(taken.kept_a_bad_value for taken in self._taken):
            return _KEPT_A_BAD_VALUE
        if any(taken.acted_around_closure() for taken in self._taken) or self._acted_first():
            return _MOVED
        return self._why_no_replay or super().why_no_replay()

    @contextmanager
    def _resumable(self, checked: list[Tensor]) -> Iterator[None]:
        """Leave the paused first pass as it was, whatever replays have run, but for the gradients that they mended."""
        first = self._pass
        self._pause = None
        self._from_replay = FromReplay.NONE
        try:
            yield
        finally:
            if self._pause is not None:
                self._pause.resume(checked, self._from_replay)
            self._pass = first

    def rerun(self, record: tuple[RecordedArguments, Callable[[], None]], sync: bool) -> Rerun:
        arguments, restore_position = record
        if self._pause is None:  # only now, so that a healthy step does without its copy of all weights
            self._pause = Pause(self._pass, self._trainer, self._module, self._parameters, self.state.edited_weights)
        if arguments is self._arguments[0]:
            self._starting_gradients.restore()
            self._undo_taken_steps()
        restore_position()
        kwargs, batch = self._copy_of(arguments)
        run = partial(self._as_it_came, arguments, partial(self._rerun, kwargs, sync))
        if self._pause.is_in_a_data_loop:
            return Rerun(run, batch)
        return Rerun(run, batch, partial(on_batch, run, kwargs, self._logged.weigh_by))

    def _undo_taken_steps(self) -> None:
        """Give the weights that this batch's optimizers have moved the values that the first pass began with."""
        assert self._step is not None
        # Those that the step edits by itself are back already, and an optimizer's copy would hold that edit.
        restored = {piece.weight for piece in self._step.record.start.pieces if isinstance(piece, SavedWeight)}
        for taken in reversed(self._taken):  # so that an optimizer's earliest copy is loaded last
            load_weights((weight, copy) for weight, copy in taken.weights_before or () if weight not in restored)

    def _rerun(self, kwargs: Arguments, sync: bool) -> Tensor | None:
        """Run `training_step` until it returns or arrives at the step in question. Returns its loss so far."""
        self._pass = replay = ManualPass(sys._getframe())
        strategy = self._trainer.strategy
        profiler = self._trainer.profiler
        with ExitStack() as stack, torch.enable_grad(), suppress(_Arrived):
            stack.callback(setattr, replay, "outermost", None)
            # With unused parameters DDP would remember those of a local pass, and fail on the next.
            if not sync and not getattr(strategy.model, "find_unused_parameters", True):
                stack.enter_context(strategy.block_backward_sync())
            for name in ("start", "stop"):  # the paused pass has its sections open
                stack.enter_context(patched(profiler, name, lambda section: None))
            stack.enter_context(self._trainer.precision_plugin.train_step_context())
            self._module.training_step(*kwargs.values())
        return replay.loss

    def _play_back(self, replay: ManualPass, closure: Any) -> Any:
        """Stand in for an optimizer's step in a replay: repeat what it did, or end the replay if it is the bad one."""
        has_arrived = replay.steps == len(self._taken)
        result = None
        if has_arrived:
            self._before_closure()
        else:
            self._taken[replay.steps].before_closure()
        if closure and (self._closure_is_due or not has_arrived):
            result = closure()
        if has_arrived:
            replay.variables = variables_of(users_frames(sys._getframe(1), replay.outermost))
            raise _Arrived

        taken = self._taken[replay.steps]
        replay.steps += 1
        replay.losses_are_used = True
        # The weights after this step are those before the optimizer's next one, or else those at the pause.
        its_next = next((later for later in self._taken[replay.steps :] if later.optimizer is taken.optimizer), None)
        moved = parameters_of(taken.optimizer)
        if its_next:
            load_weights(its_next.weights_before or ())
        else:
            assert self._pause is not None
            self._pause.load_weights(moved)
        taken.after_closure()
        if taken.streams is not None:
            taken.streams.restore()
        if taken.was_undone:
            taken.state_after.restore()
            for parameter in moved:
                parameter.grad = None
        return result
