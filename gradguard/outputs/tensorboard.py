"""The output that feeds TensorBoard and the GradGuard tab. `events.py` has the format."""

from __future__ import annotations

from pathlib import Path

from gradguard.core.history import History
from gradguard.core.output import Output
from gradguard.outputs import text
from gradguard.outputs.events import EventFile
from gradguard.records.causes import advice_for
from gradguard.records.incident import Incident
from gradguard.records.progress import Progress


class TensorBoard(Output):
    """Writes events, and keeps the history's cursor up to date, so that a checkpoint can name the records before it."""

    def __init__(self, folder: Path, history: History) -> None:
        self._history = history
        self._events = EventFile(folder, history.cursor)
        self._described: set[tuple[str, str]] = set()

    def incident(self, incident: Incident, chart_step: int) -> None:
        # A step that lost samples can be every step, and each byte costs a checksum in pure Python.
        kind = incident.place, incident.cause
        is_brief = bool(incident.dropped_samples) and kind in self._described
        if incident.action == "repaired":
            self._described.add(kind)
        report = incident.reason if is_brief else text.describe(incident)
        self._events.add_incident(incident, report, advice_for(incident), chart_step)

    def progress(self, progress: Progress) -> None:
        self._events.add_progress(progress)
        self._history.cursor = self._events.cursor
