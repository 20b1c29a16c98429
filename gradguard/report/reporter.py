"""Send each incident to the console, the incident log and TensorBoard."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from gradguard.engine.feed import Audience
from gradguard.engine.loop import Loop
from gradguard.engine.replay_costs import ReplayCost
from gradguard.incident import GuardWarning, Incident
from gradguard.progress import Counts, Cursor, Progress
from gradguard.report import fixes, text
from gradguard.report.advice import advice_for
from gradguard.state.window import Window
from gradguard.storage import incident_log, reproducer
from gradguard.storage.events import EventFile


class Reporter(Audience):
    """Rank 0 prints and logs for all. A failure to write costs one warning."""

    def __init__(self, folder: Path, rank: int, resumes: Cursor | None = None) -> None:
        self._folder, self._speaks = folder, rank == 0
        self._events = EventFile(folder, resumes)
        self._printed: set[tuple[str, str, str]] = set()
        self._warned = False

    @property
    def cursor(self) -> Cursor | None:
        return self._events.cursor if self._speaks else None

    def with_fix(self, incident: Incident) -> Incident:
        with self._harmless():
            return replace(incident, fix=fixes.suggest(incident))
        return incident

    def incident(self, incident: Incident, chart_step: int) -> None:
        if not self._speaks:
            return
        kind = incident.place, incident.action, incident.cause
        is_repeat = kind in self._printed and incident.action != "rolled_back" and not incident.renewed_budget
        if not is_repeat and incident.action != "halted":
            self._printed.add(kind)
            with self._harmless():
                _print(text.describe(incident))
        with self._harmless():
            incident_log.append(self._folder, incident)
        with self._harmless():
            # A step that lost samples can be every step, and each byte costs a checksum in pure Python.
            report = incident.reason if is_repeat and incident.dropped_samples else text.describe(incident)
            self._events.add_incident(incident, report, advice_for(incident), chart_step)

    def reproducer(
        self,
        incident: Incident,
        loop: Loop,
        window: Window,
        parameters: list[Tensor],
        repaired: list[Tensor | None] | None,
        recent_norms: list[float],
    ) -> str | None:
        path = None
        with self._harmless():
            folder = self._folder / "reproducers"
            path = reproducer.save(folder, incident, loop, window, parameters, repaired, recent_norms)
        return None if path is None else str(path)

    def frequent_replays(self, incident: Incident, cost: ReplayCost) -> None:
        if self._speaks:
            with self._harmless():
                _print(text.frequent_replays(incident, cost))

    def progress(self, progress: Progress) -> None:
        if self._speaks:
            with self._harmless():
                self._events.add_progress(progress)

    def halt_message(self, incident: Incident) -> str:
        return text.halt_message(incident)

    def conclude(self, counts: Counts) -> None:
        if counts.by_place and self._speaks:
            with self._harmless():
                _print(f"{text.summary(counts)}\n  The incident log and TensorBoard events are in {self._folder}")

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
