"""Event files written directly, for what training is too slow or too well-behaved to produce."""

import json
import time
from types import SimpleNamespace
from unittest import mock

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from gradguard.dashboard.event_files import read_folders
from gradguard.dashboard.launches import launches_in
from gradguard.dashboard.resumes import runs_of
from gradguard.outputs import events
from gradguard.outputs.event_records import LATEST_TAG
from gradguard.records.incident import Culprit, Incident
from gradguard.records.progress import ChartPoint, Progress

PLACE = "log at model.py:7"


def incident(step, action="skipped", **fields):
    culprit = Culprit("forward", op="log", file="model.py", line=7, module="encoder.0", count=1, shape=(2, 2))
    return Incident(step, action, **{"culprits": (culprit,), "symptoms": ("gradients",), **fields})


def progress(steps, loss=1.0, state=None, error="", **totals):
    by_place = {PLACE: {"skipped": totals["skipped"]}} if "skipped" in totals else {}
    points = tuple(ChartPoint(each, loss, 2.0) for each in steps)
    return Progress(steps[-1], totals, by_place=by_place, points=points, state=state, error=error)


def write(file, *items):
    """Returns what a checkpoint saved after them would hold."""
    for each in items:
        (file.add_incident if isinstance(each, Incident) else file.add_progress)(each)
    return file.cursor


def clock_at(seconds):
    """Dates the records that are written meanwhile."""
    return mock.patch.object(events, "time", SimpleNamespace(time=lambda: seconds, time_ns=time.time_ns))


def launch(folder, *items):
    """What one process writes: a file of its own."""
    write(events.EventFile(folder), *items)
    path = max(folder.glob("*tfevents*"))
    return path.rename(path.with_name(f"{path.name}.ended"))


def raw_record(folder, record):
    """A record that this version would never write."""
    folder.mkdir(parents=True, exist_ok=True)
    event = Event()
    event.summary.value.append(events._string("gradguard/records/raw/0", "gradguard", json.dumps(record)))
    event.summary.value.append(events._string(LATEST_TAG, "gradguard", "gradguard/records/raw/0"))
    with open(folder / "events.out.tfevents.9999999999.raw", "wb") as file:
        RecordWriter(file).write(event.SerializeToString())


def read_runs(log_dir):
    return runs_of(each for name, folder in read_folders(log_dir).items() for each in launches_in(name, folder))
