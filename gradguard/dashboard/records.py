"""The records of event files, in the form that the dashboard works with. `outputs/event_records.py` parses them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradguard.dashboard.series import Series
from gradguard.outputs import event_records
from gradguard.outputs.event_records import (
    ChartValue,
    IncidentOutline,
    NewerFormat,
    StoredIncident,
    StoredProgress,
    StoredRecord,
)
from gradguard.records.progress import Cursor


@dataclass(frozen=True)
class Record:
    """Who wrote a record, and when."""

    launch: str
    """Names the guard that wrote it, and sorts by when that guard was made."""
    index: int
    time: float
    cwd: str
    resumes: Cursor | None
    step: int
    """On the axis of the user's own curves."""


@dataclass(frozen=True)
class IncidentRecord(Record):
    """An incident, with the fields that lists and filters need taken out of it."""

    incident: dict[str, Any]
    """As it was stored, for the page."""
    places: tuple[str, ...]
    """Each site that failed by itself on this step, the first to fail first."""
    advice: str
    action: str
    modules: tuple[str, ...]
    rank: int
    symptoms: frozenset[str]

    @property
    def place(self) -> str:
        return self.places[0]


@dataclass(frozen=True)
class ProgressRecord(Record):
    """The counts so far, without those that are 0, and the chart points since the last such record."""

    totals: dict[str, int]
    repaired: dict[str, int]
    by_place: dict[str, dict[str, int]]
    guard_seconds: float
    total_seconds: float
    loss: Series
    gradient_norm: Series
    shares: dict[str, Series]
    state: str | None
    error: str


@dataclass
class Folder:
    """What could be read of one folder's records."""

    records: list[Record] = field(default_factory=list)
    damaged: int = 0
    refusal: str | None = None
    """Why nothing of the folder is shown. A part of it could pass for a healthy whole."""

    def add(self, payloads: Iterable[bytes]) -> None:
        """Parse these records. A damaged one costs only itself."""
        for payload in payloads:
            try:
                self.records.append(parse(payload))
            except NewerFormat as error:
                self.refusal = str(error)
            except (ValueError, OverflowError, RecursionError):
                self.damaged += 1


def parse(payload: bytes) -> Record:
    stored = event_records.from_json(payload)
    if isinstance(stored, StoredIncident):
        return _incident_record(stored)
    return _progress_record(stored)


def _incident_record(stored: StoredIncident) -> IncidentRecord:
    outline = IncidentOutline.model_validate(stored.incident)
    modules = dict.fromkeys(culprit.module for culprit in outline.culprits if culprit.module is not None)
    return IncidentRecord(
        *_header(stored),
        step=outline.step if stored.step is None else stored.step,
        incident=stored.incident,
        places=_places(stored),
        advice=stored.advice,
        action=outline.action,
        modules=tuple(modules),
        rank=outline.rank,
        symptoms=outline.symptoms,
    )


def _progress_record(stored: StoredProgress) -> ProgressRecord:
    return ProgressRecord(
        *_header(stored),
        step=stored.step,
        totals=_without_zeros(stored.totals),
        repaired=_without_zeros(stored.repaired),
        by_place={place: _without_zeros(counts) for place, counts in stored.by_place.items()},
        guard_seconds=stored.guard_seconds,
        total_seconds=stored.total_seconds,
        loss=_series(stored.steps, stored.loss),
        gradient_norm=_series(stored.steps, stored.gradient_norm),
        shares={place: _series(shares.steps, shares.values) for place, shares in stored.shares.items()},
        state=stored.state or None,
        error=stored.error,
    )


def _header(stored: StoredRecord) -> tuple[str, int, float, str, Cursor | None]:
    """The fields of `Record` that come before `step`."""
    return stored.launch, stored.index, stored.time, stored.cwd, stored.resumes


def _places(stored: StoredIncident) -> tuple[str, ...]:
    if stored.places:
        return tuple(stored.places)
    if stored.place is None:
        raise ValueError("the incident has no place")
    return (stored.place,)


def _without_zeros(counts: dict[str, int]) -> dict[str, int]:
    return {name: count for name, count in counts.items() if count}


def _series(steps: list[int], values: list[ChartValue]) -> Series:
    if len(steps) != len(values):
        raise ValueError(f"{len(steps)} steps have {len(values)} values")
    return Series(np.array(steps, dtype=np.int64), np.array(values, dtype=np.float64))  # NumPy reads "nan" and "inf"
