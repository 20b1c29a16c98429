"""Parse the JSON records that `storage/events.py` stores."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradguard.dashboard.series import Series
from gradguard.records.progress import Cursor

# What this reader understands. Importing the writer's would bring the whole reporter into TensorBoard.
NEWEST_FORMAT = 1
PLUGIN_NAME = "gradguard"
LATEST_TAG = "gradguard/latest"


class NewerFormat(ValueError):
    def __init__(self, found: int) -> None:
        super().__init__(
            f"written by a newer GradGuard, in format {found}; this one reads up to format {NEWEST_FORMAT}. "
            "Upgrade gradguard to open it."
        )


@dataclass(frozen=True)
class Record:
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
    incident: dict[str, Any]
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
        for payload in payloads:
            try:
                self.records.append(parse(payload))
            except NewerFormat as error:
                self.refusal = str(error)
            except (ValueError, KeyError, TypeError, AttributeError):
                self.damaged += 1


def parse(payload: bytes) -> Record:
    data = json.loads(payload, parse_constant=str)
    if data["format"] > NEWEST_FORMAT:
        raise NewerFormat(data["format"])
    resumes = Cursor(str(origin["launch"]), int(origin["records"])) if (origin := data.get("resumes")) else None
    header = str(data["launch"]), int(data["index"]), float(data["time"]), str(data["cwd"]), resumes
    if data["kind"] == "incident":
        incident = data["incident"]
        modules = dict.fromkeys(each["module"] for each in incident["culprits"] if each["module"] is not None)
        return IncidentRecord(
            *header,
            step=int(data.get("step", incident["step"])),
            incident=incident,
            places=tuple(map(str, data.get("places") or [data["place"]])),
            advice=str(data["advice"]),
            action=str(incident["action"]),
            modules=tuple(modules),
            rank=int(incident["rank"]),
            symptoms=frozenset(incident["symptoms"]),
        )
    return ProgressRecord(
        *header,
        step=int(data["step"]),
        totals=_counts(data["totals"]),
        repaired=_counts(data["repaired"]),
        by_place={place: _counts(counts) for place, counts in data["by_place"].items()},
        guard_seconds=float(data["guard_seconds"]),
        total_seconds=float(data["total_seconds"]),
        loss=_series(data["steps"], data["loss"]),
        gradient_norm=_series(data["steps"], data["gradient_norm"]),
        shares={place: _series(each["steps"], each["values"]) for place, each in data["shares"].items()},
        state=str(data["state"]) if data.get("state") else None,
        error=str(data.get("error", "")),
    )


def _counts(counts: dict[str, Any]) -> dict[str, int]:
    return {name: int(count) for name, count in counts.items() if count}


def _series(steps: list[int], values: list[float | str]) -> Series:
    if len(steps) != len(values):
        raise ValueError(f"{len(steps)} steps have {len(values)} values")
    return Series(np.array(steps, dtype=np.int64), np.array(values, dtype=np.float64))
