"""The record of one optimizer step's batches, from which it can be replayed or undone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.state.edited_weights import Checksums
from gradguard.state.gradients import SavedGradients
from gradguard.state.module_tree import ModuleTree
from gradguard.state.random_streams import RandomStreams
from gradguard.state.snapshots import Saved, Setting, Snapshot

_WINDOWS_TO_WATCH = 3  # a momentum encoder starts as a copy, so its first update changes nothing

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
    record: Any
    """What its loop needs to run it again."""
    streams: RandomStreams
    outside_changes: Snapshot | None
    outside_settings: list[Setting]
    """What hooks or validation changed since the batch before. A replay does not rerun those."""


class ModelState(ModuleTree):
    """Knows where a model keeps state: its random generators too, and the weights that its steps edit."""

    def __init__(self, model: nn.Module, extra: Callable[[], Iterable[Saved]] = tuple) -> None:
        super().__init__(model, extra)
        devices = {each.device for each in model.parameters() if each.device.type not in ("cpu", "meta")}
        values = (value for module in model.modules() for value in vars(module).values())
        self.streams = partial(RandomStreams, devices, [each for each in values if isinstance(each, torch.Generator)])
        self.unread_checksums: Checksums | None = None
        self.is_learning, self._windows = True, 0

    def begin_window(self) -> bool:
        """Whether it is one of the first few, which show whether steps edit weights and large buffers."""
        self.read_checksums()
        self._windows += 1
        self.is_learning = self._windows <= _WINDOWS_TO_WATCH
        return self.is_learning

    def read_checksums(self) -> bool:
        checksums, self.unread_checksums = self.unread_checksums, None
        with suppress(torch.OutOfMemoryError):
            return checksums is not None and self.learn_edits(checksums)
        return False

    def learn_edits(self, checksums: Checksums) -> bool:
        """Returns whether a weight has changed that snapshots did not hold until now."""
        known = len(self.edited_weights)
        self.edited_weights |= dict.fromkeys(checksums.changed())
        return len(self.edited_weights) > known


class Window:
    """The batches that accumulate into one step. Holds references to them and no copy of the weights."""

    def __init__(self, state: ModelState, start: Snapshot | None = None, watches_weights: bool = False) -> None:
        self.state = state
        self.error: str | None = None
        """What kept the record from being complete."""
        is_watched = watches_weights and state.is_learning and state.begin_window()
        self.start = start or self.snapshot(is_watched, False)
        self.losses: list[Loss] = []
        self.microbatches: list[Microbatch] = []
        self._after_last: Snapshot | None = None
        self.checksums: Checksums | None = None
        if is_watched:
            with suppress(torch.OutOfMemoryError):  # a replay would still notice an edit
                self.checksums = Checksums(state.model.parameters())

    def snapshot(self, reviews_shelf: bool = False, with_settings: bool = True) -> Snapshot:
        try:
            return self.state.snapshot(reviews_shelf, with_settings)
        except Exception as error:
            self.error = repr(error)
            return Snapshot(())

    def open(self, record: Any) -> None:
        """Call just before a batch first runs."""
        changes, settings = None, []
        if (earlier := self._after_last) is not None:
            now = self.snapshot()
            changes, settings = now.changes_since(earlier), now.settings_since(earlier)
        self.microbatches.append(Microbatch(record, self.state.streams(), changes, settings))
        self.losses.append(None)

    def close(self, result: Any, more_follow: bool) -> None:
        self.losses[-1] = as_loss(result)
        self._after_last = self.snapshot() if more_follow else None

    def end_passes(self) -> None:
        """Call before an optimizer steps. A healthy step need not wait for the answer: the next window reads it."""
        if self.checksums is not None:
            checksums, self.checksums = self.checksums, None
            with suppress(torch.OutOfMemoryError):
                checksums.take_again()
                self.state.unread_checksums = checksums

    @cached_property
    def edited_weights(self) -> bool:
        """Whether the passes changed a weight of which `start` has no copy."""
        return self.state.read_checksums()

    def reruns(self, ready: Callable[[Any, bool], Rerun], sync: bool) -> Iterator[Rerun]:
        """Each batch again, with the state and the random streams set as it first found them."""
        for microbatch in reversed(self.microbatches):
            for attributes, name, before, _ in microbatch.outside_settings:
                attributes[name] = before
        self.start.restore()
        for microbatch in self.microbatches:
            for attributes, name, _, after in microbatch.outside_settings:
                attributes[name] = after
            if microbatch.outside_changes:
                microbatch.outside_changes.restore()
            rerun = ready(microbatch.record, sync and microbatch is self.microbatches[-1])
            microbatch.streams.rewind()
            yield rerun

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Hide buffers that a batch has spoiled, from a validation or checkpoint that falls before the step."""
        spoiled = [each for each in self.start.buffers if not all_finite([each.current]) and each.was_finite]
        present = Snapshot(each.again() for each in spoiled)
        Snapshot(spoiled).restore()
        try:
            yield
        finally:
            present.restore()


class Bookmark:
    """The end of a step's first pass, to return to when no replay is kept."""

    def __init__(self, window: Window, parameters: list[Tensor], scaler: GradScaler | None) -> None:
        state, self._start = window.state, window.start
        self._state, self._snapshot, self._streams = state, state.snapshot(reviews_shelf=True), state.streams()
        self._restore_scaler = scaler and _torch.saved_unscale_records(scaler)
        self._checksums, self.gradients = Checksums(state.model.parameters()), SavedGradients(parameters)
        self._found_edits = False

    def finds_edits(self) -> bool:
        """Whether the replays have changed a weight or a large buffer that they could not put back."""
        self._found_edits |= self._state.learn_edits(self._checksums)
        return self._found_edits or any(each.is_lost for each in self._start.buffers)

    def restore(self) -> None:
        self._snapshot.restore()
        self._streams.restore()
        if self._restore_scaler:
            self._restore_scaler()
        self.gradients.restore()


def as_loss(result: Any) -> Loss:
    if type(result) is Tensor and not result.requires_grad:  # as Lightning gives it, on every step
        return result
    if isinstance(result, Tensor):
        return _torch.local_part(result.detach() if result.requires_grad else result)
    return torch.tensor(result, dtype=torch.float64) if isinstance(result, float) else None
