"""How many steps ended which way, and when skipping has to stop."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from gradguard.policy import SkipPolicy


class Tally:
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


class SkipBudget:
    def __init__(self, policy: SkipPolicy) -> None:
        self._policy = policy
        self._in_a_row = 0
        self._recent: deque[bool] = deque(maxlen=policy.window)

    def spend(self, skipped: bool) -> str | None:
        """Count a step. Returns the limit that it broke, if any."""
        self._recent.append(skipped)
        self._in_a_row = self._in_a_row + 1 if skipped else 0
        if self._in_a_row >= self._policy.max_consecutive:
            return f"{self._in_a_row} steps in a row were skipped"
        if skipped and sum(self._recent) / self._policy.window > self._policy.max_share:
            return f"{sum(self._recent)} of the last {len(self._recent)} steps were skipped"
        return None
