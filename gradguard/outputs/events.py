"""Incidents and progress as TensorBoard events, in a file of their own whatever logger the run has.

Each is stored twice: as text or scalars for TensorBoard's own tabs, and as a JSON record for the GradGuard tab.
TensorBoard samples the values of one tag, and a step that goes backwards erases later ones. So a record has a tag to
itself.
"""

from __future__ import annotations

import io
import json
import math
import os
import re
import textwrap
import time
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_TENSOR, Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from gradguard.outputs import log_folder
from gradguard.records.incident import Incident
from gradguard.records.progress import OUTCOMES, Cursor, Progress

FORMAT = 1
PLUGIN_NAME = "gradguard"
LATEST_TAG = "gradguard/latest"
"""Names the newest record, so that a reader learns of a change without listing every tag."""

_PREFIX = "events.out.tfevents."
_PROCESS = uuid.uuid4().hex[:8]  # a container gets the same process id each time


class EventFile:
    """Written in step with training. A `SummaryWriter` has a thread that a plain loop gives no moment to close."""

    def __init__(self, folder: Path, resumes: Cursor | None = None) -> None:
        self._folder, self._resumes = folder, resumes
        self._path: Path | None = None
        self._launch = f"{time.time_ns():016x}{uuid.uuid4().hex[:4]}"  # sorts by time
        self._records = 0
        self._last_step = 0

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._launch, self._records)

    def add_incident(
        self, incident: Incident, report: str = "", advice: str = "", chart_step: int | None = None
    ) -> None:
        """`report` is the text for TensorBoard's own tab, and `chart_step` the step on the user's own curves."""
        step = incident.step if chart_step is None else chart_step
        tag = f"gradguard/incidents/step_{incident.step:08d}_{incident.action}/{self._launch[-4:]}_{self._records}"
        text = _string(tag, "text", textwrap.indent(report, "    "))  # indented, Markdown leaves it as is
        fields = {
            "incident": incident,
            "step": step,
            "place": incident.place,
            "places": incident.places,
            "advice": advice,
        }
        self._write(step, [text, *self._record("incident", fields)])

    def add_progress(self, progress: Progress) -> None:
        shares: dict[str, dict[str, list[Any]]] = defaultdict(lambda: {"steps": [], "values": []})
        for each in progress.shares:
            shares[each.place]["steps"].append(each.step)
            shares[each.place]["values"].append(_number(each.share))
        fields = {
            "step": progress.step,
            "totals": dict(progress.totals),
            "repaired": dict(progress.repaired),
            "by_place": {place: dict(counts) for place, counts in progress.by_place.items()},
            "guard_seconds": progress.guard_seconds,
            "total_seconds": progress.total_seconds,
            "steps": [each.step for each in progress.points],
            "loss": [_number(each.loss) for each in progress.points],
            "gradient_norm": [_number(each.gradient_norm) for each in progress.points],
            "shares": shares,
            "state": progress.state,
            "error": progress.error,
        }
        counts = [
            Summary.Value(tag=f"gradguard/{name}_steps", simple_value=progress.totals.get(name, 0)) for name in OUTCOMES
        ]
        self._write(progress.step, [*counts, *self._record("progress", fields)])

    def _record(self, kind: str, fields: dict[str, Any]) -> list[Summary.Value]:
        header = {"format": FORMAT, "kind": kind, "launch": self._launch, "index": self._records, "time": time.time()}
        origin = {"cwd": os.getcwd(), "resumes": self._resumes}
        text = json.dumps({**header, **origin, **fields}, default=vars, separators=(",", ":"))
        tag = f"gradguard/records/{self._launch}/{self._records}"
        self._records += 1
        return [_string(tag, PLUGIN_NAME, text), _string(LATEST_TAG, PLUGIN_NAME, tag)]

    def _write(self, step: int, values: list[Summary.Value]) -> None:
        self._last_step = max(step, self._last_step)  # keeps the scalars' earlier points
        if not (self._path and self._path.exists()):
            log_folder.create(self._folder)
        self._path = self._path or _newest_file(self._folder)
        with open(self._path, "ab", buffering=0) as file:
            start, buffer = file.tell(), io.BytesIO()
            records = RecordWriter(buffer)
            if not start:
                records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            event = Event(wall_time=time.time(), step=self._last_step, summary=Summary(value=values))
            records.write(event.SerializeToString())
            if file.write(buffer.getvalue()) != buffer.tell():
                file.truncate(start)  # half a record would hide all that follow it
                raise OSError(f"no room left for {self._path}")


def _newest_file(folder: Path) -> Path:
    """TensorBoard's Python loader follows only the file that sorts last, so one process's guards share that file."""
    # No host name: Weights & Biases' `sync_tensorboard` uploads each event file that has this machine's.
    suffix = f".{PLUGIN_NAME}.{os.getpid()}.{_PROCESS}"
    last = max((each.name for each in folder.glob(f"{_PREFIX}*")), default="")
    if last.endswith(suffix):
        return folder / last
    stamp = re.match(r"\d+", last.removeprefix(_PREFIX))
    seconds = max(int(time.time()), int(stamp[0]) + 1 if stamp else 0)
    return folder / f"{_PREFIX}{seconds:010d}{suffix}"


def _string(tag: str, plugin: str, text: str) -> Summary.Value:
    value = Summary.Value(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.metadata.data_class = DATA_CLASS_TENSOR
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(text.encode())
    return value


def _number(value: float) -> float | str:
    """Five digits are plenty for a chart, and each byte costs a checksum in pure Python. JSON has no NaN."""
    return float(f"{value:.5g}") if math.isfinite(value) else str(value)
