"""Incidents and progress as TensorBoard events, in a file of their own whatever logger the run has.

Each is stored twice: as text or scalars for TensorBoard's own tabs, and as a JSON record for the GradGuard tab.
TensorBoard samples the values of one tag, and a step that goes backwards erases later ones. So a record has a tag to
itself. `event_records.py` has the shapes of the records.
"""

from __future__ import annotations

import io
import os
import re
import textwrap
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_TENSOR, Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from gradguard.outputs import event_records, log_folder
from gradguard.outputs.event_records import (
    LATEST_TAG,
    PLUGIN_NAME,
    StoredIncident,
    StoredProgress,
    StoredRecord,
    StoredShares,
    chart_value,
)
from gradguard.records.incident import Incident
from gradguard.records.progress import OUTCOMES, Cursor, Progress, Share

_PREFIX = "events.out.tfevents."
_PROCESS = uuid.uuid4().hex[:8]  # a container gets the same process id each time


class EventFile:
    """Appends one guard's records to an event file, each as it comes.

    It is no `SummaryWriter`, since that has a thread which a plain loop gives no moment to close.
    """

    def __init__(self, folder: Path, resumes: Cursor | None = None) -> None:
        self._folder = folder
        self._resumes = resumes
        self._path: Path | None = None
        self._launch = f"{time.time_ns():016x}{uuid.uuid4().hex[:4]}"  # sorts by time
        self._records = 0
        self._last_step = 0

    @property
    def cursor(self) -> Cursor:
        """How far it has got with its records."""
        return Cursor(self._launch, self._records)

    def add_incident(
        self, incident: Incident, report: str = "", advice: str = "", chart_step: int | None = None
    ) -> None:
        """Write an incident's text and its record.

        Args:
            report: The text for TensorBoard's own tab.
            chart_step: The step on the user's own curves.
        """
        step = incident.step if chart_step is None else chart_step
        tag = f"gradguard/incidents/step_{incident.step:08d}_{incident.action}/{self._launch[-4:]}_{self._records}"
        text = _string(tag, "text", textwrap.indent(report, "    "))  # indented, Markdown leaves it as is
        record = StoredIncident(
            **self._header("incident"),
            incident=vars(incident),
            step=step,
            place=incident.place,
            places=list(incident.places),
            advice=advice,
        )
        self._write(step, [text, *self._tagged(record)])

    def add_progress(self, progress: Progress) -> None:
        """Write the counts as scalars, and all of the progress as a record."""
        record = StoredProgress(
            **self._header("progress"),
            step=progress.step,
            totals=dict(progress.totals),
            repaired=dict(progress.repaired),
            by_place={place: dict(counts) for place, counts in progress.by_place.items()},
            guard_seconds=progress.guard_seconds,
            total_seconds=progress.total_seconds,
            steps=[point.step for point in progress.points],
            loss=[chart_value(point.loss) for point in progress.points],
            gradient_norm=[chart_value(point.gradient_norm) for point in progress.points],
            shares=_by_place(progress.shares),
            state=progress.state,
            error=progress.error,
        )
        counts = [
            Summary.Value(tag=f"gradguard/{name}_steps", simple_value=progress.totals.get(name, 0)) for name in OUTCOMES
        ]
        self._write(progress.step, [*counts, *self._tagged(record)])

    def _header(self, kind: str) -> dict[str, Any]:
        """The fields that the next record begins with."""
        header = StoredRecord(
            format=event_records.FORMAT,
            kind=kind,
            launch=self._launch,
            index=self._records,
            time=time.time(),
            cwd=os.getcwd(),
            resumes=self._resumes,
        )
        return dict(header)

    def _tagged(self, record: StoredRecord) -> list[Summary.Value]:
        """The record under a tag of its own, and that tag as the latest. This counts the record."""
        text = event_records.to_json(record)
        tag = f"gradguard/records/{record.launch}/{record.index}"
        self._records += 1
        return [_string(tag, PLUGIN_NAME, text), _string(LATEST_TAG, PLUGIN_NAME, tag)]

    def _write(self, step: int, values: list[Summary.Value]) -> None:
        """Append one event, whole or not at all."""
        self._last_step = max(step, self._last_step)  # keeps the scalars' earlier points
        if not (self._path and self._path.exists()):
            log_folder.create(self._folder)
        self._path = self._path or _newest_file(self._folder)
        with open(self._path, "ab", buffering=0) as file:
            start = file.tell()
            buffer = io.BytesIO()
            records = RecordWriter(buffer)
            if not start:
                records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            event = Event(wall_time=time.time(), step=self._last_step, summary=Summary(value=values))
            records.write(event.SerializeToString())
            if file.write(buffer.getvalue()) != buffer.tell():
                file.truncate(start)  # half a record would hide all that follow it
                raise OSError(f"no room left for {self._path}")


def _by_place(shares: Iterable[Share]) -> dict[str, StoredShares]:
    by_place: dict[str, StoredShares] = {}
    for share in shares:
        if share.place not in by_place:
            by_place[share.place] = StoredShares(steps=[], values=[])
        by_place[share.place].steps.append(share.step)
        by_place[share.place].values.append(chart_value(share.share))
    return by_place


def _newest_file(folder: Path) -> Path:
    """The file to write to: the folder's last if this process made it, or else a new one that sorts after it.

    TensorBoard's Python loader follows only the file that sorts last, so one process's guards share that file.
    """
    # No host name: Weights & Biases' `sync_tensorboard` uploads each event file that has this machine's.
    suffix = f".{PLUGIN_NAME}.{os.getpid()}.{_PROCESS}"
    last = max((file.name for file in folder.glob(f"{_PREFIX}*")), default="")
    if last.endswith(suffix):
        return folder / last
    stamp = re.match(r"\d+", last.removeprefix(_PREFIX))
    earliest = int(stamp[0]) + 1 if stamp else 0  # the last file may be from a machine whose clock is ahead
    seconds = max(int(time.time()), earliest)
    return folder / f"{_PREFIX}{seconds:010d}{suffix}"


def _string(tag: str, plugin: str, text: str) -> Summary.Value:
    """A summary value that holds this text, for that plugin to read."""
    value = Summary.Value(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.metadata.data_class = DATA_CLASS_TENSOR
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(text.encode())
    return value
