"""Notice when steps that are repaired by replay are frequent enough to slow a run."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass

_FREQUENT = 10
_WINDOW = 100


@dataclass(frozen=True)
class ReplayCost:
    steps: int
    out_of: int
    """So many of so many recent steps were repaired by replay."""
    replays: int
    seconds: float
    """For the latest of them."""


class ReplayCosts:
    def __init__(self) -> None:
        self._recent = defaultdict[str, deque[int]](lambda: deque(maxlen=_FREQUENT))
        self._told: set[str] = set()

    def add(self, place: str, steps_seen: int, replays: int, seconds: float) -> ReplayCost | None:
        """Count a repair for the fault at this place. Returns its cost the first time that they are frequent."""
        recent = self._recent[place]
        recent.append(steps_seen)
        span = steps_seen - recent[0] + 1
        if place in self._told or len(recent) < _FREQUENT or span > _WINDOW:
            return None
        self._told.add(place)
        return ReplayCost(_FREQUENT, span, replays, seconds)
