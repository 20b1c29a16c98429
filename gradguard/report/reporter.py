"""Send each incident to the console, the incident log and TensorBoard."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from gradguard.incident import GuardWarning, Incident
from gradguard.report import incident_log, text
from gradguard.report.events import EventFile
from gradguard.tally import Tally

FOLDER_NAME = "gradguard_logs"


class Reporter:
    """Writes nothing until there is an incident. A failure to write costs one warning."""

    def __init__(self, log_dir: str | os.PathLike[str] | None) -> None:
        # A remote directory such as s3://bucket cannot be appended to, so its log stays in the working directory.
        is_local = log_dir is not None and "://" not in os.fspath(log_dir)
        self.folder = Path(log_dir if log_dir and is_local else "").expanduser().absolute() / FOLDER_NAME
        self._events = EventFile(self.folder)
        self._printed: set[tuple[str, str]] = set()
        self._warned = False

    def incident(self, incident: Incident) -> None:
        if (incident.place, incident.action) not in self._printed and incident.action != "halted":
            self._printed.add((incident.place, incident.action))
            with self._harmless():
                _print(text.describe(incident))
        with self._harmless():
            incident_log.append(self.folder, incident)
        with self._harmless():
            self._events.add_incident(incident)

    def counts(self, step: int, tally: Tally) -> None:
        with self._harmless():
            self._events.add_counts(step, tally)

    def halt_message(self, incident: Incident) -> str:
        return text.halt_message(incident)

    def conclude(self, step: int, tally: Tally) -> None:
        if tally.by_place:
            self.counts(step, tally)
            with self._harmless():
                _print(f"{text.summary(tally)}\n  The incident log and TensorBoard events are in {self.folder}")

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                warnings.warn(f"GradGuard could not write a report: {error!r}", GuardWarning, stacklevel=1)


def _print(message: str) -> None:
    tqdm.write(message, file=sys.stderr)  # lifts any progress bar, and redraws it below
