"""Incidents and counts as TensorBoard events, in a file of their own whatever logger the run has."""

from __future__ import annotations

import os
import socket
import textwrap
import time
import uuid
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from gradguard.incident import Incident
from gradguard.report.text import describe
from gradguard.tally import OUTCOMES, Tally


class EventFile:
    """Written in step with training. A `SummaryWriter` has a thread that a plain loop gives no moment to close."""

    def __init__(self, folder: Path) -> None:
        name = (
            f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        )
        self._path = folder / name
        self._last_step = 0

    def add_incident(self, incident: Incident) -> None:
        # TensorBoard samples the records of one tag, hence a tag each. Indented, Markdown shows the text as it is.
        tag = f"gradguard/incidents/step_{incident.step:08d}_{incident.action}"
        self._write(incident.step, [summary.text(tag, textwrap.indent(describe(incident), "    "))])

    def add_counts(self, step: int, tally: Tally) -> None:
        self._write(step, [summary.scalar(f"gradguard/{name}_steps", tally.totals[name]) for name in OUTCOMES])

    def _write(self, step: int, summaries: list[Summary]) -> None:
        self._last_step = max(step, self._last_step)  # a step that goes backwards erases later ones
        values = [value for each in summaries for value in each.value]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "ab") as file:
            records = RecordWriter(file)
            if not file.tell():
                records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            event = Event(wall_time=time.time(), step=self._last_step, summary=Summary(value=values))
            records.write(event.SerializeToString())
