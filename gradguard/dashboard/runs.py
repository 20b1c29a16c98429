"""One run across its resumes: which records stand, and what they add up to."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from gradguard.dashboard.launches import Launch
from gradguard.dashboard.records import IncidentRecord, ProgressRecord
from gradguard.dashboard.series import Series, joined
from gradguard.records.incident import poisons_a_run


@dataclass(frozen=True)
class IncidentEntry:
    """An incident as one of a run's."""

    position: int
    """In the run's `entries`. The page asks for an incident by this."""
    record: IncidentRecord
    folder: str
    redone: bool
    """A resume went back to before this step, so the counts leave it out."""


@dataclass(frozen=True)
class RunCounts:
    """A run's steps by outcome, its repaired steps by fidelity, and its steps by place and outcome."""

    totals: Counter[str]
    repaired: Counter[str]
    by_place: dict[str, Counter[str]]


@dataclass(frozen=True)
class _Cut:
    """Where a resume took over from a launch: at a record if its checkpoint named one, or else at a step."""

    index: float = math.inf
    step: float = math.inf


class LoggedRun:
    """A training run, as the records of its first launch and of its resumes tell it."""

    def __init__(self, folder: str, attempt: int, launches: list[Launch], lineage: list[Launch]) -> None:
        """List the incidents of all launches, and mark those that a resume has undone.

        Args:
            attempt: Which of its folder's runs it is, counted from 1.
            lineage: Those of `launches` that led to the last. The rest were tries that came to nothing.
        """
        self.folder = folder
        self.attempt = attempt
        self.launches = launches
        self.id = f"{attempt}:{folder}"
        self.first = launches[0]
        self.last = launches[-1]
        self._cuts = _cuts(lineage)
        self.entries: list[IncidentEntry] = []
        for launch in launches:
            cut = self._cuts.get(launch, _Cut(index=0))  # a try that came to nothing is undone whole
            for record in launch.incidents:
                redone = record.index >= cut.index or record.step >= cut.step
                self.entries.append(IncidentEntry(len(self.entries), record, launch.folder, redone))
        self.standing = [entry for entry in self.entries if not entry.redone]

    @cached_property
    def last_progress(self) -> ProgressRecord | None:
        """The latest progress record that no resume has undone."""
        for launch in reversed(self._cuts):
            if records := self._progress(launch):
                return records[-1]
        return None

    @cached_property
    def counts(self) -> RunCounts:
        """The last progress record's counts, plus the incidents since: a killed run writes no final one."""
        last = self.last_progress
        counts = RunCounts(Counter(), Counter(), defaultdict(Counter))
        if last:
            counts.totals.update(last.totals)
            counts.repaired.update(last.repaired)
            counts.by_place.update({place: Counter(outcomes) for place, outcomes in last.by_place.items()})
        for entry in self.standing:
            record = entry.record
            is_counted = last is not None and (record.launch, record.index) < (last.launch, last.index)
            if not is_counted and record.action != "halted":
                counts.totals[record.action] += 1
                for place in record.places:
                    counts.by_place[place][record.action] += 1
                if record.action == "repaired":
                    counts.repaired[record.incident["fidelity"]] += 1
        return counts

    @property
    def halt(self) -> IncidentEntry | None:
        """The incident at which the last launch halted, if it did."""
        return self.entries[-1] if self.last.incidents and self.last.last_state == "halted" else None

    @cached_property
    def poisoning(self) -> IncidentEntry | None:
        """The first incident that let non-finite values into the model."""
        observed = (entry for entry in self.standing if entry.record.action == "observed")
        return next((entry for entry in observed if any(map(poisons_a_run, entry.record.symptoms))), None)

    @property
    def lacks_beginning(self) -> bool:
        """Whether its counts include the steps of an earlier launch that is not here."""
        return bool(self.first.progress) and self.first.is_resumed

    @property
    def began_poisoned(self) -> bool:
        """Whether its weights were already non-finite when it resumed from a launch that is not here."""
        if not self.lacks_beginning:
            return False
        if self.poisoning is None:
            return self.counts.by_place.get("weights", Counter())["observed"] > 0
        return self.poisoning.record.step <= self.first.first_step and "weights" in self.poisoning.record.symptoms

    @property
    def poisoned_at(self) -> int | None:
        """The step from which the model holds non-finite values."""
        if self.began_poisoned:
            return self.first.first_step
        return self.poisoning.record.step if self.poisoning else None

    @cached_property
    def loss(self) -> Series:
        return self._joined(lambda record: record.loss)

    @cached_property
    def gradient_norm(self) -> Series:
        return self._joined(lambda record: record.gradient_norm)

    def shares(self, place: str) -> Series:
        """The share of a site's elements that were bad, by step."""
        return self._joined(lambda record: record.shares.get(place))

    def _progress(self, launch: Launch) -> list[ProgressRecord]:
        """A launch's progress records from before the checkpoint that the next one resumed."""
        return [record for record in launch.progress if record.index < self._cuts[launch].index]

    def _joined(self, pick: Callable[[ProgressRecord], Series | None]) -> Series:
        """One curve across the lineage, of which `pick` takes a part from each record."""
        curves = []
        for launch, cut in self._cuts.items():
            parts = filter(None, map(pick, self._progress(launch)))
            curves.append(joined(parts).between(-math.inf, cut.step - 1))
        return joined(curves)


def _cuts(lineage: list[Launch]) -> dict[Launch, _Cut]:
    """Where each launch's records cease to stand, oldest launch first."""
    cuts = {lineage[-1]: _Cut()}
    step = math.inf  # a resume that is known only by its first step cuts all earlier launches there
    for child, parent in pairwise(reversed(lineage)):
        if child.resumes:
            cuts[parent] = _Cut(index=child.resumes.records, step=step)
        else:
            step = min(step, child.first_step)
            cuts[parent] = _Cut(step=step)
    return dict(reversed(cuts.items()))
