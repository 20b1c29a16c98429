"""The output that appends each incident to the incident log. `incident_log.py` has the format."""

from __future__ import annotations

from pathlib import Path

from gradguard.core.history import History
from gradguard.core.output import Output
from gradguard.outputs import incident_log
from gradguard.records.incident import Incident


class IncidentLog(Output):
    """Keeps each incident in the log folder, for `gradguard report` and for a resume."""

    def __init__(self, folder: Path, history: History) -> None:
        self._folder = folder

    def incident(self, incident: Incident, chart_step: int) -> None:
        incident_log.append(self._folder, incident)
