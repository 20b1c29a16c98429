"""The end of a step's first pass: what to return to when no replay is kept, and what replays must leave alone."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.state.edited_weights import Checksums
from gradguard.state.gradients import SavedGradients
from gradguard.state.python.finder import HOOKS, Depth
from gradguard.state.python.pieces import Place
from gradguard.state.python.source_writes import SourceWrites
from gradguard.state.python.stray_writes import StrayWrites
from gradguard.state.random_streams import LIBRARIES, RandomStreams
from gradguard.state.step_record import StepRecord

_GROUPS = Place(None, "optimizer.param_groups", False)


class FirstPassState:
    """All that the first pass left, saved before any replay. It also finds the writes that no replay can undo."""

    def __init__(
        self, record: StepRecord, parameters: list[Tensor], optimizers: list[Optimizer], scaler: GradScaler | None
    ) -> None:
        state = self._state = record.state
        self._record = record
        record.python.close()
        record.note_final_streams()

        self._lost = [*record.python.lost_writes()]
        """Where the step writes what could not be put back for a replay."""
        for place in self._lost:
            state.finder.learn(place)
        if record.has_lost_a_hook():
            self._lost.append(HOOKS)

        self._snapshot = state.snapshot(reviews_file=True)
        self._python = state.finder.snapshot(record.roots, Depth.THOROUGH)
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        schedulers = (scheduler.__dict__ for scheduler in self._python.schedulers)
        tables: list[dict[str, Any]] = [*groups, *schedulers]
        self._rates = [(settings, settings.copy()) for settings in tables]
        self._hooks = state.finder.hooks()
        self._streams = state.streams()
        """With those of all libraries. The record's final streams have only those that it saved at the start."""
        self._unsaved_streams = RandomStreams((), (), LIBRARIES.keys() - record.libraries)
        self._restore_scaler = scaler and _torch.saved_unscale_records(scaler)
        self._checksums = Checksums(state.model.parameters())
        self._found_edits = False
        self.gradients = SavedGradients(parameters)

        self.stray_writes = StrayWrites(self._saved_tensors, self._uncopied_tensors)
        self.source_writes = SourceWrites(self._python, record.python, state.finder)
        self._copied_weights = {*state.edited_weights}
        self._groups = [(optimizer.param_groups, [*optimizer.param_groups]) for optimizer in optimizers]

    def finds_edits(self) -> bool:
        """Whether the replays have changed a weight or a large buffer that they could not put back."""
        weights = [tensor for tensor in self.stray_writes.uncopied.edited() if tensor not in self._uncopied_elsewhere]
        self._state.edited_weights.update(dict.fromkeys(weights))
        self._found_edits |= bool(weights)
        self._found_edits |= self._state.learn_edits(self._checksums)
        return self._found_edits or any(saved.is_lost for saved in self._record.start.buffers)

    def lost_state(self) -> str | None:
        """Names other state that the step writes and a replay could not start from. A copy is kept from now on."""
        finder = self._state.finder
        self._learn_python_writes()
        self._learn_uncopied_writes()
        for place in self.source_writes.found():
            finder.learn(place)
            self._lost.append(place)
        if any(len(groups) != len(saved) for groups, saved in self._groups):
            self._lost.append(_GROUPS)
        finder.missed.update(self._lost)
        strays = self.stray_writes.found()
        finder.learn_strays(strays)

        names = [f"`{place}`" for place in self._lost]
        names += [f"a tensor at {line}" for line in strays.values()]
        names += self._unsaved_draws()
        return names[0] if names else None

    def _learn_python_writes(self) -> None:
        """Count as lost what the replays have changed in Python state or hooks, unless the record can undo it."""
        python = self._record.python
        hooks = self._hooks.changes()
        python.is_torn |= bool(hooks)
        changes = [change for change in (*self._python.changes(), *hooks) if not python.can_undo(change)]
        self._state.finder.learn_from(changes)
        self._lost += [change.before.place for change in changes]

    def _unsaved_draws(self) -> list[str]:
        """Names the streams that a replay drew from and the step had not saved. Later steps save them."""
        drawn = self._unsaved_streams.libraries_drawn_from()
        self._state.libraries_in_use |= drawn
        return [LIBRARIES[name].title for name in sorted(drawn)]

    def keep_first_draws(self) -> None:
        """After a repair, go back to the first pass's streams if the replay drew nothing.

        What only the first pass drew, as for a cache, is not to be drawn again.
        """
        if not self._record.microbatches[-1].streams.have_moved():
            self._streams.restore()

    def changes_of_rates(self) -> list[str]:
        """The optimizers' and schedulers' numbers that a replay has changed. As text, so that NaN equals NaN."""
        return [
            f"{index} {name} {value!r}"
            for index, (settings, saved) in enumerate(self._rates)
            for name, value in settings.items()
            if isinstance(value, int | float) and repr(value) != repr(saved.get(name))
        ]

    def restore_rates(self) -> None:
        """Put back the optimizers' and schedulers' settings.

        Call after each replay, so that a step which sets the learning rate or steps a scheduler has done so once.
        """
        for settings, saved in self._rates:
            settings.update(saved)

    def restore(self) -> None:
        """Put everything back as the first pass left it."""
        self.restore_rates()
        for groups, saved in self._groups:
            groups[:] = saved
        if self.stray_writes.uncopied.has_copies:
            self.finds_edits()  # while they still show, so that later steps keep a copy
            self._learn_uncopied_writes()
            self.stray_writes.uncopied.restore()
        self._snapshot.restore()
        self._record.python.return_to_the_end()
        self._python.restore()
        self._hooks.restore()
        self._streams.restore()
        if self._restore_scaler:
            self._restore_scaler()
        self.gradients.restore()

    def _saved_tensors(self) -> Iterator[Tensor | None]:
        """Those that are put back before each replay, so that writes to them need no watching."""
        model = self._state.model
        yield from (tensor for weight in model.parameters() for tensor in (weight, weight.grad))
        yield from (weight.grad for weight in self.gradients.parameters)
        yield from model.buffers()
        yield from self._record.python.copied_tensors()

    def _uncopied_tensors(self) -> Iterator[Tensor]:
        """Those that the step can reach, and of which its start has no copy."""
        yield from (weight for weight in self._state.model.parameters() if weight not in self._copied_weights)
        yield from self._uncopied_elsewhere

    @cached_property
    def _uncopied_elsewhere(self) -> dict[Tensor, Place]:
        """The uncopied tensors that are no weights of the model."""
        copied = {*self._record.python.copied_tensors()}
        return {tensor: place for tensor, place in self._python.tensors_to_check().items() if tensor not in copied}

    def _learn_uncopied_writes(self) -> None:
        """Count as lost those of them that a replay has edited."""
        for tensor in self.stray_writes.uncopied.edited():
            if place := self._uncopied_elsewhere.get(tensor):
                self._state.finder.learn(place)
                self._lost.append(place)
