"""The JSON records in event files, as `events.py` writes them and the dashboard reads them.

This imports neither torch nor tensorboard. A field with a default is one that older files lack. Names such as an
action's or a state's are plain strings, and unknown keys are passed over, since a later release may add to either.
"""

from __future__ import annotations

import json
import math
from typing import Any

from pydantic import BaseModel

from gradguard.records.progress import Cursor

FORMAT = 1
PLUGIN_NAME = "gradguard"
LATEST_TAG = "gradguard/latest"
"""Names the newest record, so that a reader learns of a change without listing every tag."""

ChartValue = float | str
"""A finite number, or else `nan`, `inf` or `-inf` as text, since JSON has none of those."""


class NewerFormat(ValueError):
    """A record written by a later release. The message goes after "FOLDER was"."""

    def __init__(self, found: float) -> None:
        super().__init__(
            f"written by a newer GradGuard, in format {found}; this one reads up to format {FORMAT}. "
            "Upgrade gradguard to open it."
        )


class StoredRecord(BaseModel):
    """What each record begins with."""

    format: int
    kind: str
    """`incident` or `progress`."""
    launch: str
    """Names the guard that wrote it, and sorts by when that guard was made."""
    index: int
    """Its position among that guard's records."""
    time: float
    cwd: str
    resumes: Cursor | None = None
    """Where the checkpoint was saved that this guard started from."""


class StoredIncident(StoredRecord):
    """One incident, with what the dashboard cannot work out from its fields alone."""

    incident: dict[str, Any]
    """The fields of `Incident`. They reach the page as they are, with any that a later release has added."""
    step: int | None = None
    """On the axis of the user's own curves."""
    place: str | None = None
    """The first of `places`, and all that an older file has."""
    places: list[str] | None = None
    advice: str


class CulpritOutline(BaseModel):
    """The fields of a culprit that a reader relies on."""

    module: str | None
    line: int | None


class IncidentOutline(BaseModel):
    """The fields of `StoredIncident.incident` that a reader relies on."""

    step: int
    action: str
    fidelity: str | None
    culprits: list[CulpritOutline]
    symptoms: frozenset[str]
    rank: int


class StoredShares(BaseModel):
    """The share of one site's elements that were bad, on each of these steps."""

    steps: list[int]
    values: list[ChartValue]


class StoredProgress(StoredRecord):
    """A `Progress`, with its points and shares as columns."""

    step: int
    totals: dict[str, int]
    repaired: dict[str, int]
    by_place: dict[str, dict[str, int]]
    guard_seconds: float
    total_seconds: float
    steps: list[int]
    """Those of `loss` and `gradient_norm`."""
    loss: list[ChartValue]
    gradient_norm: list[ChartValue]
    shares: dict[str, StoredShares]
    """By place."""
    state: str | None = None
    error: str = ""


def chart_value(value: float) -> ChartValue:
    """A number as it is stored. Five digits are plenty for a chart, and each byte costs a checksum in pure Python."""
    return float(f"{value:.5g}") if math.isfinite(value) else str(value)


def to_json(record: StoredRecord) -> str:
    # Not pydantic's own JSON, which refuses the surrogates that stand for a file name that is not UTF-8.
    return json.dumps(record.model_dump(), separators=(",", ":"))


def from_json(payload: bytes) -> StoredIncident | StoredProgress:
    """Parse one record. Raises `NewerFormat` for one of a later release, and `ValueError` for a damaged one."""
    data = json.loads(payload, parse_constant=str)  # a bare NaN must not reach the page, whose parser refuses it
    # The format comes first, since a newer record may have any shape.
    number = data.get("format") if isinstance(data, dict) else None
    if not isinstance(number, int | float):
        raise ValueError("not a GradGuard record: it has no format number")
    if number > FORMAT:
        raise NewerFormat(number)
    if data.get("kind") == "incident":
        return StoredIncident.model_validate(data)
    return StoredProgress.model_validate(data)
