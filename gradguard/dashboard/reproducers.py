"""The command that replays an incident, or another at its site, from where the file is now."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from gradguard.dashboard.runs import Entry, Run
from gradguard.outputs.commands import located, replay_command


@dataclass(frozen=True)
class Replay:
    entry: Entry
    """The incident whose step was saved."""
    command: str
    is_found: bool


class Reproducers:
    """`log_dir` is None where TensorBoard was given no single directory."""

    def __init__(self, run: Run, log_dir: Path | None) -> None:
        self._log_dir = log_dir
        self._saved = [each for each in run.entries if each.record.incident.get("reproducer")]
        self._replays: dict[int, Replay] = {}

    def replay_for(self, entry: Entry) -> Replay | None:
        """Only a site's first incident saves its step."""
        at_site = (each for each in self._saved if entry.record.place in each.record.places)
        saved = min(at_site, key=lambda each: (each is not entry, each.redone), default=None)
        if saved is None:
            return None
        if saved.position not in self._replays:
            self._replays[saved.position] = self._replay(saved)
        return self._replays[saved.position]

    def _replay(self, entry: Entry) -> Replay:
        folder = self._log_dir and self._log_dir.expanduser() / entry.folder
        path = located(str(entry.record.incident["reproducer"]), folder)
        return Replay(entry, replay_command(path), os.path.isfile(path))
