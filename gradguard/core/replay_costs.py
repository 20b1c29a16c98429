"""Notice when steps that are repaired by replay are frequent enough to slow a run."""

from __future__ import annotations

from collections import defaultdict, deque

from gradguard.core.history import History
from gradguard.core.step_result import StepResult
from gradguard.records.progress import ReplayCost

# So many repairs within so many steps are frequent.
_FREQUENT = 10
_WINDOW = 100


class ReplayCosts:
    def __init__(self, history: History) -> None:
        self._history = history
        self._recent = defaultdict[str, deque[int]](lambda: deque(maxlen=_FREQUENT))
        self._frequent: set[str] = set()
        self._new: list[ReplayCost] = []

    def add(self, result: StepResult, steps_seen: int) -> bool:
        """Count a step that was repaired by replay. Returns whether some fault has just become frequent."""
        if result.incident:
            places = [result.incident.place]
        else:
            places = [self._history.place_of[site] for site in result.mends.sites]
        for place in dict.fromkeys(places):
            recent = self._recent[place]
            recent.append(steps_seen)
            span = steps_seen - recent[0] + 1
            if place not in self._frequent and len(recent) == _FREQUENT and span <= _WINDOW:
                self._frequent.add(place)
                self._note_cost(place, span, result)
        return bool(self._new)

    def take(self) -> tuple[ReplayCost, ...]:
        """The costs that have not been reported yet."""
        new = tuple(self._new)
        self._new.clear()
        return new

    def _note_cost(self, place: str, span: int, latest: StepResult) -> None:
        repairs = (past for past in self._history.incidents() if past.action == "repaired" and place in past.places)
        if first := next(repairs, None):
            self._new.append(ReplayCost(first, _FREQUENT, span, latest.replays, latest.replay_seconds))
