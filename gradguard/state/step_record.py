"""The record of one optimizer step's batches, from which it can be replayed or undone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.state.comm_hooks import SavedHookState, hook_states_of
from gradguard.state.edited_weights import Checksums, SavedWeight
from gradguard.state.module_tree import ModuleTree
from gradguard.state.python.record import PythonRecord
from gradguard.state.random_streams import LIBRARIES, RandomStreams
from gradguard.state.snapshots import Saved, Snapshot
from gradguard.state.structure import Structure

_STEPS_TO_WATCH = 3  # a momentum encoder starts as a copy, so its first update changes nothing
_FIRST_LOOK = 8
"""After the first few, this step is watched, and then others at intervals that double."""
_MOST_BETWEEN_LOOKS = 1024

Loss = Tensor | None
Runner = Callable[[], Any]
"""One batch's forward and backward pass. Returns the loss."""


class BatchIsFixed(Exception):
    """A pass cannot run on another batch. The message says why, for a skip's reason."""


@dataclass(frozen=True)
class Rerun:
    """A batch that is ready to run again."""

    run: Runner
    batch: Any
    """As `run` will read it."""
    on: Callable[[Any], Runner] | None = None
    """Gives what to call in place of `run`, for the same pass on a changed batch. Either may raise `BatchIsFixed`."""


@dataclass(slots=True)
class Microbatch:
    """One of a step's batches, with the state that its first pass started from."""

    record: Any
    """What its loop needs to run it again."""
    streams: RandomStreams
    outside_changes: Snapshot | None
    """What hooks or validation changed since the batch before. A replay does not rerun those."""
    final_streams: RandomStreams | None = None
    """Where its first pass left them. For the last batch, None until the step is to be replayed."""

    def has_drawn_otherwise(self) -> bool:
        """Whether the replay of it that has just run left the streams elsewhere than the first pass did.

        One that lacks a draw, as for a cache or a lazy layer, shifts all later ones.
        """
        return self.final_streams is not None and self.streams.have_moved() and self.final_streams.have_moved()


class ModelState(ModuleTree):
    """Knows where a model keeps state: its random generators too, and the weights that its steps edit."""

    def __init__(self, model: nn.Module, extra: Callable[[], Iterable[Saved]] = tuple) -> None:
        self.comm_hooks = hooks = hook_states_of(model)
        super().__init__(model, (lambda: [*extra(), *map(SavedHookState, hooks)]) if hooks else extra)
        devices = {weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")}
        values = (value for module in model.modules() for value in vars(module).values())
        generators = [value for value in values if isinstance(value, torch.Generator)]
        self.streams = partial(RandomStreams, devices, generators)
        """Saves the random streams as they stand."""
        self.libraries_in_use = frozenset[str]()
        """Those from whose random streams a pass has been seen to draw."""
        self.unread_checksums: Checksums | None = None
        """Those of the latest watched step. To read them waits for the device, so that is put off."""
        self.steps_to_watch = _STEPS_TO_WATCH
        """The first few show what steps edit: weights, large buffers and Python state."""
        self._steps = 0
        self._next_look = _FIRST_LOOK
        self.is_new = True
        """Until an optimizer has been seen to leave the weights alone before it calls its closure."""
        weights: list[Tensor] = [*model.parameters()]
        self.witnesses = weights[:1] + weights[-1:]
        """A change in their versions shows that steps have begun to edit weights later in the run."""

    def begin_step(self) -> bool:
        """Count a step, and return whether it is to be watched.

        Later ones are too, now and then: a teacher or a bank may first be written after a warm-up.
        """
        if self.unread_checksums is not None:
            self.read_checksums()
        self._steps += 1
        if self._steps == self._next_look:
            self._next_look += min(self._steps, _MOST_BETWEEN_LOOKS)
            self.steps_to_watch = max(self.steps_to_watch, 1)
        self.steps_to_watch -= 1
        return self.steps_to_watch >= 0

    def watch_again(self) -> None:
        """Watch the next few steps.

        Only once: a step that undoes its edit exactly shows nothing new next time either.
        """
        self.steps_to_watch = _STEPS_TO_WATCH
        self.witnesses = []

    def read_checksums(self) -> bool:
        """Do `learn_edits` for the checksums that are unread, if there are any."""
        checksums, self.unread_checksums = self.unread_checksums, None
        with suppress(torch.OutOfMemoryError):
            return checksums is not None and self.learn_edits(checksums)
        return False

    def learn_edits(self, checksums: Checksums) -> bool:
        """Have snapshots copy whatever has changed. Returns whether a weight is among it that they lacked so far."""
        known = len(self.edited_weights)
        for tensor in checksums.changed():
            if tensor in checksums.places:
                self.finder.learn(checksums.places[tensor])
            else:
                self.edited_weights[tensor] = None
        return len(self.edited_weights) > known


class StepRecord:
    """The batches that accumulate into one step. Holds references to them and no copy of the weights."""

    def __init__(self, state: ModelState, start: Snapshot | None = None, watches_weights: bool = False) -> None:
        self.state = state
        self.error: str | None = None
        """What kept the record from being complete."""
        is_watched = watches_weights and state.begin_step()
        self.start = start or self.snapshot(is_watched)
        self._is_watched = is_watched
        self.libraries = frozenset(LIBRARIES) if is_watched else state.libraries_in_use
        """Those whose random streams it saves."""
        if watches_weights and start is None:
            state.keep_structure()
        self.first_node = _torch.next_node_number()
        self.was_rebuilt = False
        """Whether the model got other submodules, weights, buffers or hooks between two batches."""
        self.python = PythonRecord(state.finder, is_thorough=is_watched)
        self.roots: Sequence[Any] = ()
        """What the passes run besides the model."""
        self.losses: list[Loss] = []
        self.microbatches: list[Microbatch] = []
        self._around_the_gap: tuple[Snapshot, Snapshot] | None = None
        """From the end of the batch before the latest, and from the latest one's start."""
        self._at_a_bad_loss: Checksums | None = None
        self._after_last: Snapshot | None = None
        """The state after the latest batch, if another follows."""
        self._hook_ids: list[int] = []
        """All hooks after the latest batch, which shows a change between two batches."""
        self._users_hooks: set[int] = set()
        """The user's hooks that any pass began with, which shows a removal within a pass."""
        self._versions: list[int] | None = _torch.versions(state.witnesses)
        self._checksums: Checksums | None = None
        if is_watched:
            with suppress(torch.OutOfMemoryError):  # a replay would still notice an edit
                self._checksums = Checksums(state.model.parameters())

    def snapshot(self, reviews_file: bool = False) -> Snapshot:
        """The model's state as it stands. If that fails, it is empty, and `error` says why."""
        try:
            return self.state.snapshot(reviews_file)
        except Exception as error:
            self.error = repr(error)
            return Snapshot(())

    def open(self, record: Any, roots: Sequence[Any], parameters: list[Tensor], optimizer_came_first: bool) -> None:
        """Record a batch, just before it first runs. An optimizer that came first may have moved the weights for it."""
        changes = None
        if self._after_last is not None:
            now = self.snapshot()
            self._around_the_gap = self._after_last, now
            changes = now.changes_since(self._after_last)
            if any(isinstance(piece, Structure) for piece in changes.pieces):
                self.was_rebuilt = True
                self.state.keep_structure()
            self.was_rebuilt |= self.state.finder.hook_ids() != self._hook_ids
        elif optimizer_came_first and self.state.edited_weights:
            changes = Snapshot(map(SavedWeight, self.state.edited_weights))
        self.roots = roots
        try:
            self.state.finder.leave_to_the_loop(parameters)
            self.python.open(roots)
            self._users_hooks.update(self.state.finder.users_hook_ids())
            if self._checksums is not None and not self.microbatches:
                self._checksums.add(self.python.start.tensors_to_check())
        except Exception as error:
            self.error = repr(error)
        self.microbatches.append(Microbatch(record, self.state.streams(self.libraries), changes))
        self.losses.append(None)

    def note_earlier_hooks(self) -> None:
        """Have replays of the batch that was just opened start from the state that an optimizer's hooks have left."""
        self._around_the_gap = None
        self.microbatches[-1].outside_changes = self.snapshot()

    def close(self, result: Any, more_follow: bool) -> None:
        """Record the latest batch's loss and, if more follow, the state that it has left."""
        self.losses[-1] = as_loss(result)
        self._after_last = self.snapshot() if more_follow else None
        if self._is_watched:
            self._learn_draws()
        if more_follow:
            self.note_final_streams()
            self._hook_ids = self.state.finder.hook_ids()
            self._noting_errors(partial(self.python.close, may_wait=False))

    def note_bad_loss(self) -> None:
        """Note what the latest batch has read, before a hook can change it. More batches follow.

        A finite loss shows by itself whether a replay has read the same weights and buffers. This batch has none.
        """
        self._noting_errors(self._compare_across_the_gap)
        self._noting_errors(self._sum_the_weights)

    def _compare_across_the_gap(self) -> None:
        """Find the buffers that a hook has edited through `.data` just before the latest batch."""
        if self._around_the_gap is not None:
            before, after = self._around_the_gap
            self._around_the_gap = None
            self.microbatches[-1].outside_changes = after.edits_since(before)

    def _sum_the_weights(self) -> None:
        if self._at_a_bad_loss is None:
            self._at_a_bad_loss = Checksums(self.state.model.parameters())
            copied = {*self.python.copied_tensors()}
            elsewhere = self.python.start.tensors_to_check()
            self._at_a_bad_loss.add({tensor: place for tensor, place in elsewhere.items() if tensor not in copied})

    def has_lost_a_hook(self) -> bool:
        """Whether a pass has removed one of the user's that it began with, which a replay would lack."""
        return not self._users_hooks.issubset(self.state.finder.hook_ids())

    def note_final_streams(self) -> None:
        """Save where the latest batch has left the random streams."""
        if self.microbatches:
            self.microbatches[-1].final_streams = self.state.streams(self.libraries)

    def end_passes(self) -> None:
        """Learn what the passes have written. Call before an optimizer steps.

        A healthy step need not wait for the device's answer: the next step reads it.
        """
        versions, self._versions = self._versions, None
        if versions is None:  # another optimizer has stepped since
            return
        if self._is_watched:  # under manual optimization the pass goes on, and may be replayed first
            self._learn_draws()
        if self._at_a_bad_loss is not None:
            self._noting_errors(self._at_a_bad_loss.take_again)
        if self.python.can_teach:
            self._noting_errors(self.python.learn)
        if (checksums := self._checksums) is not None:
            self._checksums = None
            with suppress(torch.OutOfMemoryError):
                checksums.take_again()
                self.state.unread_checksums = checksums
        elif versions != _torch.versions(self.state.witnesses) and not self.state.edited_weights:
            self.state.watch_again()

    def _learn_draws(self) -> None:
        """Note which libraries' streams the pass drew from.

        Call at its end, since what a loader draws between two passes needs no saving.
        """
        if self.microbatches:
            self.state.libraries_in_use |= self.microbatches[-1].streams.libraries_drawn_from()

    def _noting_errors(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.error = repr(error)

    @cached_property
    def edited_weights(self) -> bool:
        """Whether the passes, or a hook between them, changed a weight of which `start` has no copy."""
        is_edited = self.state.read_checksums()
        if (checksums := self._at_a_bad_loss) is not None:
            is_edited |= self.state.learn_edits(checksums) or any(
                map(checksums.places.__contains__, checksums.changed())
            )
        return is_edited

    def reruns(self, ready: Callable[[Any, bool], Rerun], sync: bool) -> Iterator[Rerun]:
        """Each batch again, with the state and the random streams set as it first found them."""
        self._compare_across_the_gap()
        self.start.restore()
        self.python.rewind()
        for index, microbatch in enumerate(self.microbatches):
            self.python.catch_up(index)
            if microbatch.outside_changes:
                microbatch.outside_changes.restore()
            rerun = ready(microbatch.record, sync and microbatch is self.microbatches[-1])
            microbatch.streams.rewind()
            yield rerun


def as_loss(result: Any) -> Loss:
    """What a pass returned, as a detached tensor. None if that was neither a tensor nor a float."""
    if type(result) is Tensor and not result.requires_grad:  # as Lightning gives it, on every step
        return result
    if isinstance(result, Tensor):
        return _torch.local_part(result.detach() if result.requires_grad else result)
    return torch.tensor(result, dtype=torch.float64) if isinstance(result, float) else None
