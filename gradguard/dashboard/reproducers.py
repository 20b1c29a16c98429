"""The command that replays an incident, or another at its site, from where the file is now."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from gradguard.dashboard.runs import IncidentEntry, LoggedRun
from gradguard.outputs.commands import located, replay_command


@dataclass(frozen=True)
class ReplayCommand:
    """The line that runs `gradguard replay` on one reproducer."""

    entry: IncidentEntry
    """The incident whose step was saved."""
    command: str
    is_found: bool
    """Whether the file is on this machine."""


class Reproducers:
    """Finds a run's reproducers. `log_dir` is None where TensorBoard was given no single directory."""

    def __init__(self, run: LoggedRun, log_dir: Path | None) -> None:
        self._log_dir = log_dir
        self._saved = [entry for entry in run.entries if entry.record.incident.get("reproducer")]
        self._replays: dict[int, ReplayCommand] = {}

    def replay_for(self, entry: IncidentEntry) -> ReplayCommand | None:
        """The command for this incident or else another at its site, since only a site's first saves its step."""
        at_site = (other for other in self._saved if entry.record.place in other.record.places)
        # Its own comes first, and then one that no resume has undone.
        saved = min(at_site, key=lambda other: (other is not entry, other.redone), default=None)
        if saved is None:
            return None
        if saved.position not in self._replays:
            self._replays[saved.position] = self._replay(saved)
        return self._replays[saved.position]

    def _replay(self, entry: IncidentEntry) -> ReplayCommand:
        folder = self._log_dir and self._log_dir.expanduser() / entry.folder
        path = located(str(entry.record.incident["reproducer"]), folder)
        return ReplayCommand(entry, replay_command(path), os.path.isfile(path))
