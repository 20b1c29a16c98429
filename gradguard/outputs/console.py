"""The output that prints: each kind of incident once, and a table at the end."""

from __future__ import annotations

import sys
from pathlib import Path

from tqdm import tqdm

from gradguard.core.history import History
from gradguard.core.output import Output
from gradguard.outputs import text
from gradguard.records.incident import Incident
from gradguard.records.progress import Counts, Progress


class Console(Output):
    """Prints to stderr. Incidents are of one kind if they share their place, action and cause."""

    def __init__(self, folder: Path, history: History) -> None:
        self._folder = folder
        self._printed: set[tuple[str, str, str]] = set()

    def incident(self, incident: Incident, chart_step: int) -> None:
        if incident.action == "halted":  # the exception carries the same text
            return
        kind = incident.place, incident.action, incident.cause
        always_matters = incident.action == "rolled_back" or incident.renewed_budget
        if kind not in self._printed or always_matters:
            self._printed.add(kind)
            say(text.describe(incident))

    def progress(self, progress: Progress) -> None:
        for cost in progress.replay_costs:
            say(text.frequent_replays(cost))

    def close(self, counts: Counts) -> None:
        if counts.by_place:
            say(f"{text.summary(counts)}\n  The incident log and TensorBoard events are in {self._folder}")


def say(message: str) -> None:
    """Print above any progress bar, which is then drawn again."""
    tqdm.write(message, file=sys.stderr)
