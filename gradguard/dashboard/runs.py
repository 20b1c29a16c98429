"""Group a folder's records into runs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from gradguard.dashboard.records import Folder, IncidentRecord, ProgressRecord, Record
from gradguard.dashboard.series import Series, joined


class Launch:
    """What one guard wrote, from a fresh start or from a checkpoint."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = list(records)
        self.incidents = [each for each in self.records if isinstance(each, IncidentRecord)]
        self.progress = [each for each in self.records if isinstance(each, ProgressRecord)]
        sampled = [int(each.loss.steps[0]) for each in self.progress[:1] if len(each.loss.steps)]
        self.first_step = min([self.records[0].step, *sampled])

    @property
    def is_resumed(self) -> bool:
        """Counts carry over a resume, so there are more of them than steps that this launch has seen."""
        if not self.progress:
            return self.first_step > 0
        first = self.progress[0]
        return self.first_step > 0 and sum(first.totals.values()) > first.step - self.first_step + 1


@dataclass(frozen=True)
class Entry:
    record: IncidentRecord
    redone: bool
    """A resume went back to before this step, so the counts leave it out."""


@dataclass(frozen=True)
class Counts:
    totals: Counter[str]
    repaired: Counter[str]
    by_place: dict[str, Counter[str]]


class Run:
    """A launch and those that resumed it. A script started twice in one folder makes two runs."""

    def __init__(self, folder: str, attempt: int, launches: list[Launch]) -> None:
        self.folder, self.attempt, self.launches = folder, attempt, launches
        self.id = f"{attempt}:{folder}"
        self.last_record = launches[-1].records[-1]
        self.last_progress = next((each.progress[-1] for each in reversed(launches) if each.progress), None)
        # For each launch, the step from which a later one took over.
        self._ends = [
            min((later.first_step for later in launches[position + 1 :]), default=math.inf)
            for position in range(len(launches))
        ]
        self.entries = [
            Entry(record, record.step >= end)
            for launch, end in zip(launches, self._ends, strict=True)
            for record in launch.incidents
        ]

    @cached_property
    def counts(self) -> Counts:
        """The last progress record's, and the incidents since: a killed run writes no final one."""
        last = self.last_progress
        counts = Counts(Counter(), Counter(), defaultdict(Counter))
        if last:
            counts.totals.update(last.totals)
            counts.repaired.update(last.repaired)
            counts.by_place.update({place: Counter(outcomes) for place, outcomes in last.by_place.items()})
        for record in (each.record for each in self.entries if not each.redone):
            is_counted = last is not None and (record.launch, record.index) < (last.launch, last.index)
            if not is_counted and record.action != "halted":
                counts.totals[record.action] += 1
                counts.by_place[record.place][record.action] += 1
                if record.action == "repaired":
                    counts.repaired[record.incident["fidelity"]] += 1
        return counts

    @cached_property
    def loss(self) -> Series:
        return self._joined(lambda record: record.loss)

    @cached_property
    def gradient_norm(self) -> Series:
        return self._joined(lambda record: record.gradient_norm)

    def shares(self, place: str) -> Series:
        return self._joined(lambda record: record.shares.get(place))

    def _joined(self, pick: Callable[[ProgressRecord], Series | None]) -> Series:
        return joined(
            joined(filter(None, map(pick, launch.progress))).between(-math.inf, end - 1)
            for launch, end in zip(self.launches, self._ends, strict=True)
        )


def runs_in(name: str, folder: Folder) -> list[Run]:
    if folder.refusal:
        return []
    # A copy of an event file beside the original repeats its records.
    unique = {(each.launch, each.index): each for each in folder.records}
    chains: list[list[Launch]] = []
    for _, records in groupby((unique[key] for key in sorted(unique)), key=lambda each: each.launch):
        launch = Launch(records)
        if chains and launch.is_resumed:
            chains[-1].append(launch)
        else:
            chains.append([launch])
    return [Run(name, attempt, chain) for attempt, chain in enumerate(chains, start=1)]
