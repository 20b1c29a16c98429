"""What every kind of guard tells of its run."""

from __future__ import annotations

from gradguard.core.history import History
from gradguard.outputs import text
from gradguard.records.incident import Incident, Swap


class RunSummary:
    """Gives a guard that has a `_history` the public means to read it."""

    _history: History

    @property
    def incidents(self) -> tuple[Incident, ...]:
        """Each site's first incidents and the latest of the rest, oldest first."""
        return self._history.incidents()

    @property
    def swaps(self) -> tuple[Swap, ...]:
        """The call sites whose gradient the guard now mends."""
        return tuple(self._history.swaps.values())

    def summary(self) -> str:
        """The table of steps by site and outcome."""
        return text.summary(self._history.counts)
