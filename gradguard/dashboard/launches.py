"""Group a folder's records by the guard that wrote them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import groupby, pairwise

from gradguard.dashboard.records import Folder, IncidentRecord, ProgressRecord, Record

# A running launch counts as silent after this many seconds, and so many times its longest pause.
_LEAST_SILENCE = 120.0
_PAUSES_OF_SILENCE = 3


class Launch:
    """What one guard wrote, from a fresh start or from a checkpoint."""

    def __init__(self, folder: str, records: Iterable[Record]) -> None:
        self.folder = folder
        self.records = list(records)
        self.incidents = [record for record in self.records if isinstance(record, IncidentRecord)]
        self.progress = [record for record in self.records if isinstance(record, ProgressRecord)]
        first = self.records[0]
        self.id = first.launch
        self.resumes = first.resumes
        self.began = first.time
        self.updated = self.records[-1].time
        self.first_step = first.step
        if self.progress and len(self.progress[0].loss.steps):  # its points may be from before the first record
            self.first_step = min(first.step, int(self.progress[0].loss.steps[0]))

    @property
    def is_resumed(self) -> bool:
        """Whether it started from a checkpoint."""
        if self.resumes:
            return True
        if self.first_step <= 0:
            return False
        if not self.progress:
            return True
        # Where no origin is named, the counts tell: they carry over, so they exceed the steps of this launch.
        first = self.progress[0]
        own_steps = first.step - self.first_step + 1
        return sum(first.totals.values()) > own_steps

    @property
    def last_state(self) -> str | None:
        """What the guard said last. None in a log that does not record it."""
        if self.incidents and self.incidents[-1].action == "halted":
            return "halted"
        return self.progress[-1].state if self.progress else None

    def state_at(self, now: float) -> str | None:
        """Its last state, or `silent` if a record is overdue: a killed process cannot say that it has ended."""
        is_overdue = self.last_state == "running" and now - self.updated > self._patience
        return "silent" if is_overdue else self.last_state

    @cached_property
    def _patience(self) -> float:
        """The seconds until a record is overdue. Validation writes none, so a run may repeat a long pause."""
        longest = max((later.time - earlier.time for earlier, later in pairwise(self.records)), default=0)
        return max(_LEAST_SILENCE, _PAUSES_OF_SILENCE * longest)


def launches_in(name: str, folder: Folder) -> list[Launch]:
    """A folder's launches, oldest first."""
    if folder.refusal:
        return []
    # A copy of an event file beside the original repeats its records.
    unique = {(record.launch, record.index): record for record in folder.records}
    in_order = (unique[key] for key in sorted(unique))
    return [Launch(name, records) for _, records in groupby(in_order, key=lambda record: record.launch)]
