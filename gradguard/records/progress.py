"""Plain data about a run as a whole, which the guard hands to its outputs every few seconds."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from gradguard.records.incident import Incident

OUTCOMES = ("clean", "repaired", "observed", "skipped", "rolled_back", "withheld")

State = Literal["running", "finished", "halted", "crashed", "interrupted"]


class Counts:
    """How many steps ended which way."""

    def __init__(self) -> None:
        self.totals = Counter[str]()
        self.repaired = Counter[str]()
        """By fidelity."""
        self.by_place: dict[str, Counter[str]] = defaultdict(Counter)
        self.guard_seconds = self.total_seconds = 0.0

    def count(self, outcome: str, places: Iterable[str] = ()) -> None:
        self.totals[outcome] += 1
        for place in places:
            self.by_place[place][outcome] += 1


@dataclass(frozen=True)
class Cursor:
    """How far one guard had got with its records. A checkpoint holds it, so that a resume can name its origin."""

    launch: str
    records: int


@dataclass(frozen=True)
class ChartPoint:
    """One step's loss and gradient norm, after any repair and before clipping. Either may be NaN or infinite."""

    step: int
    loss: float
    gradient_norm: float


@dataclass(frozen=True)
class Share:
    """The share of a site's elements that were bad on one step."""

    step: int
    place: str
    share: float


@dataclass(frozen=True)
class ReplayCost:
    """What a fault costs that is repaired by replay again and again."""

    incident: Incident
    """Its first repair."""
    steps: int
    out_of: int
    """So many of so many recent steps were repaired by replay."""
    replays: int
    seconds: float
    """For the latest of them."""


@dataclass(frozen=True)
class Progress:
    """Counts and seconds are cumulative, also across a resume. `points` and `shares` hold only what is new."""

    step: int
    """On the axis of the user's own curves, as are the steps of `points` and `shares`."""
    totals: Mapping[str, int]
    """Steps by outcome."""
    repaired: Mapping[str, int] = field(default_factory=dict)
    """Repaired steps by fidelity."""
    by_place: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """Steps by `Incident.place` and outcome. This includes steps that a swap mended, which are not incidents."""
    guard_seconds: float = 0.0
    """Spent in recording, scanning, replaying and reporting."""
    total_seconds: float = 0.0
    """Spent in training steps, the guard included."""
    points: tuple[ChartPoint, ...] = ()
    shares: tuple[Share, ...] = ()
    state: State | None = None
    error: str = ""
    """What a crashed run raised."""
    replay_costs: tuple[ReplayCost, ...] = ()
    """Of the faults whose replays have just become frequent."""
