"""Notice a NaN or an infinity in a step's loss, gradients or buffers. The search for a repair takes it from there."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from torch import Tensor
from torch.optim import Optimizer

from gradguard.checks.check import Check, CheckedStep
from gradguard.checks.measurements import Measurements
from gradguard.checks.scan import are_finite
from gradguard.records.incident import BUFFER, GRADIENTS, LOSS, Incident
from gradguard.records.reasons import Reason
from gradguard.repair.context import RunContext
from gradguard.state.gradients import gradients_of
from gradguard.state.placeholders import Placeholders, is_a_statistic
from gradguard.state.snapshots import SavedBuffer, Snapshot
from gradguard.state.spare_buffers import SpareBuffers
from gradguard.state.step_record import Loss

_TAKEN_BACK = Reason("buffer_taken_back", "an earlier step left a non-finite value in {names}, which is now taken back")


class NonFinite(Check):
    """A value that the user's code puts in a buffer, such as a mask of -inf, is no symptom."""

    is_ever_due = False  # a clean scan leaves nothing to find

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.placeholders = Placeholders(context.model)
        self.spares = SpareBuffers(self.placeholders)
        self._masks: dict[Hashable, Hashable] = {}
        """The buffers that were not finite before their step, each with a stamp that changes when it is written."""

    def notice(self, step: CheckedStep, measured: Measurements) -> tuple[str, ...]:
        symptoms: tuple[str, ...] = ()
        if measured.saw_huge_values:
            is_as_written = not measured.mends.sites
            symptoms = self.symptoms(step.record.losses, step.parameters, step.start, is_as_written)
        if symptoms and GRADIENTS not in symptoms and self.context.ranks.are_apart:
            # Ranks that do not vote with this one may have its gradient too, and will step by it.
            Snapshot(self.spoiled_buffers(step.start, step_is_healthy=LOSS not in symptoms)).restore()
            symptoms = (LOSS,) if LOSS in symptoms else ()
        if measured.is_unproven and not symptoms:
            return (GRADIENTS,)
        return symptoms

    def symptoms(
        self, losses: list[Loss], parameters: list[Tensor], start: Snapshot, is_as_written: bool = False
    ) -> tuple[str, ...]:
        """What is not finite after a step's passes. It may wait for the device many times.

        `is_as_written` says that no swap has acted.
        """
        found = []
        if not are_finite(losses):
            found.append(LOSS)
        if self.context.grids.alarm or not are_finite(gradients_of(parameters)):
            found.append(GRADIENTS)
        is_healthy = is_as_written and not found
        gained = self._turned_non_finite(start)
        if is_healthy:
            self.spares.keep(buffer for buffer in gained if not is_a_statistic(buffer))
        found += [BUFFER + buffer.name_in(self.context.model) for buffer in self._faults_among(gained, is_healthy)]
        return tuple(found)

    def spoiled_buffers(self, start: Snapshot, step_is_healthy: bool) -> list[SavedBuffer]:
        """Those that have gained a non-finite value since `start`, other than one of the user's own."""
        return self._faults_among(self._turned_non_finite(start), step_is_healthy)

    def watched_buffers(self, start: Snapshot) -> list[SavedBuffer]:
        """Those that a step's scan must read."""
        return [
            buffer for buffer in start.buffers if buffer.may_be_finite and not (self._masks and self.is_mask(buffer))
        ]

    def is_mask(self, buffer: SavedBuffer) -> bool:
        return self._masks.get(buffer.key) == buffer.stamp

    def note_masks(self, buffers: Iterable[SavedBuffer]) -> None:
        """Leave these out of the scan until they are written to, since they were not finite before the step."""
        for buffer in buffers:
            self._masks[buffer.key] = buffer.stamp
            self.placeholders.note(buffer)

    def count_step(self, optimizer: Optimizer, incident: Incident | None) -> Incident | None:
        """Put back buffers that a finite step has spoiled, if steps keep failing. The incident then says so."""
        if not self.spares.saved:
            return incident
        restored = self.spares.count(id(optimizer), was_skipped=incident is not None and incident.action == "skipped")
        if not (incident and restored) or self.context.has_peers:  # ranks must keep the same incidents
            return incident
        names = ", ".join(f"`{buffer.name_in(self.context.model)}`" for buffer in restored)
        return incident.with_reason(_TAKEN_BACK.format(names=names))

    def _faults_among(self, gained: list[SavedBuffer], step_is_healthy: bool) -> list[SavedBuffer]:
        if step_is_healthy:
            return [buffer for buffer in gained if is_a_statistic(buffer)]
        return [buffer for buffer in gained if not self.placeholders.explain(buffer)]

    def _turned_non_finite(self, start: Snapshot) -> list[SavedBuffer]:
        if are_finite([buffer.current for buffer in start.buffers]):
            return []
        suspects = [buffer for buffer in start.buffers if not are_finite([buffer.current])]
        masks = [buffer for buffer in suspects if not buffer.was_finite]
        self._masks = {}
        self.note_masks(masks)
        return [buffer for buffer in suspects if buffer not in masks]
