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
    def __init__(
        self, window: StepRecord, parameters: list[Tensor], optimizers: list[Optimizer], scaler: GradScaler | None
    ) -> None:
        state = self._state = window.state
        self._window = window
        window.python.close()
        window.note_final_streams()
        self._lost = [*window.python.lost_writes()]
        for place in self._lost:
            state.finder.learn(place)
        if window.has_lost_a_hook():
            self._lost.append(HOOKS)
        self._snapshot = state.snapshot(reviews_shelf=True)
        self._python = state.finder.snapshot(window.roots, Depth.THOROUGH)
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        settings: list[dict[str, Any]] = [*groups, *(each.__dict__ for each in self._python.schedulers)]
        self._rates = [(each, each.copy()) for each in settings]
        self._hooks = state.finder.hooks()
        self._streams = state.streams()
        self._unsaved_streams = RandomStreams((), (), LIBRARIES.keys() - window.libraries)
        self._restore_scaler = scaler and _torch.saved_unscale_records(scaler)
        self._checksums = Checksums(state.model.parameters())
        self._found_edits = False
        self.gradients = SavedGradients(parameters)
        self.stray_writes = StrayWrites(self._saved_tensors, self._uncopied_tensors)
        self.source_writes = SourceWrites(self._python, window.python, state.finder)
        self._copied_weights = {*state.edited_weights}
        self._groups = [(each.param_groups, [*each.param_groups]) for each in optimizers]

    def finds_edits(self) -> bool:
        """Whether the replays have changed a weight or a large buffer that they could not put back."""
        weights = [each for each in self.stray_writes.uncopied.edited() if each not in self._uncopied_elsewhere]
        self._state.edited_weights.update(dict.fromkeys(weights))
        self._found_edits |= bool(weights)
        self._found_edits |= self._state.learn_edits(self._checksums)
        return self._found_edits or any(each.is_lost for each in self._window.start.buffers)

    def lost_state(self) -> str | None:
        """Names other state that the step writes and a replay could not start from. A copy is kept from now on."""
        finder, record = self._state.finder, self._window.python
        hooks = self._hooks.changes()
        record.is_torn |= bool(hooks)
        changes = [each for each in (*self._python.changes(), *hooks) if not record.can_undo(each)]
        finder.learn_from(changes)
        self._lost += [each.before.place for each in changes]
        self._learn_uncopied_writes()
        for place in self.source_writes.found():
            finder.learn(place)
            self._lost.append(place)
        if any(len(groups) != len(saved) for groups, saved in self._groups):
            self._lost.append(_GROUPS)
        finder.missed.update(self._lost)
        strays = self.stray_writes.found()
        finder.learn_strays(strays)
        names = [*(f"`{place}`" for place in self._lost), *(f"a tensor at {line}" for line in strays.values())]
        return next(iter([*names, *self._unsaved_draws()]), None)

    def _unsaved_draws(self) -> list[str]:
        drawn = self._unsaved_streams.libraries_drawn_from()
        self._state.libraries_in_use |= drawn
        return [LIBRARIES[each].title for each in sorted(drawn)]

    def keep_first_draws(self) -> None:
        """Call after a repair. What only the first pass drew, as for a cache, is not to be drawn again."""
        if not self._window.microbatches[-1].streams.have_moved():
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
        """After each replay, so that a step which sets the learning rate or steps a scheduler has done so once."""
        for settings, saved in self._rates:
            settings.update(saved)

    def restore(self) -> None:
        self.restore_rates()
        for groups, saved in self._groups:
            groups[:] = saved
        if self.stray_writes.uncopied.has_copies:
            self.finds_edits()  # while they still show, so that later steps keep a copy
            self._learn_uncopied_writes()
            self.stray_writes.uncopied.restore()
        self._snapshot.restore()
        self._window.python.return_to_the_end()
        self._python.restore()
        self._hooks.restore()
        self._streams.restore()
        if self._restore_scaler:
            self._restore_scaler()
        self.gradients.restore()

    def _saved_tensors(self) -> Iterator[Tensor | None]:
        model = self._state.model
        yield from (tensor for weight in model.parameters() for tensor in (weight, weight.grad))
        yield from (weight.grad for weight in self.gradients.parameters)
        yield from model.buffers()
        yield from self._window.python.copied_tensors()

    def _uncopied_tensors(self) -> Iterator[Tensor]:
        yield from (each for each in self._state.model.parameters() if each not in self._copied_weights)
        yield from self._uncopied_elsewhere

    @cached_property
    def _uncopied_elsewhere(self) -> dict[Tensor, Place]:
        """Those that are no weights of the model."""
        copied = {*self._window.python.copied_tensors()}
        return {tensor: place for tensor, place in self._python.tensors_to_check().items() if tensor not in copied}

    def _learn_uncopied_writes(self) -> None:
        for tensor in self.stray_writes.uncopied.edited():
            if place := self._uncopied_elsewhere.get(tensor):
                self._state.finder.learn(place)
                self._lost.append(place)
