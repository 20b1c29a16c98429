import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from unittest.mock import ANY

import pytest
from harness import INF, NAN
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from gradguard.outputs.event_records import LATEST_TAG
from gradguard.outputs.events import EventFile
from gradguard.records.incident import Culprit, Incident
from gradguard.records.progress import ChartPoint, Cursor, Progress, Share

FOLDER = Path("logs")


def stored(plugin):
    """The values of each of a plugin's tags, as TensorBoard's own reader finds them."""
    events = EventAccumulator(str(FOLDER)).Reload()
    return {tag: events.Tensors(tag) for tag in events.PluginTagToContent(plugin) if tag != LATEST_TAG}


def records():
    texts = [each.tensor_proto.string_val[0] for values in stored("gradguard").values() for each in values]
    return [json.loads(each, parse_constant=pytest.fail) for each in texts]


def test_equal_incidents_each_get_their_own_tags():
    for file in (EventFile(FOLDER), EventFile(FOLDER)):
        file.add_incident(Incident(3, "skipped"))
        file.add_incident(Incident(3, "skipped"))
    assert (len(stored("text")), len(stored("gradguard"))) == (4, 4)
    assert {(each["format"], each["incident"]["step"], each["place"]) for each in records()} == {(1, 3, "unknown site")}


def test_progress_is_strict_json():
    points = (ChartPoint(0, 1 / 3, INF), ChartPoint(1, NAN, 2e-30))
    EventFile(FOLDER).add_progress(Progress(1, {"clean": 2}, points=points, shares=(Share(1, "here", 0.25),)))
    (record,) = records()
    assert (record["steps"], record["loss"], record["gradient_norm"]) == ([0, 1], [0.33333, "nan"], ["inf", 2e-30])
    assert record["shares"] == {"here": {"steps": [1], "values": [0.25]}}


def test_each_kind_of_record_has_its_documented_keys():
    incident = Incident(3, "skipped", culprits=(Culprit("forward", op="log", file="caf\udce9.py", line=7),))
    file = EventFile(FOLDER, Cursor("earlier", 4))
    file.add_incident(incident, advice="clamp it", chart_step=30)
    file.add_progress(Progress(30, {"clean": 0, "skipped": 1}, by_place={incident.place: {"skipped": 1}}))
    first, second = records()
    header = {"format": 1, "launch": file.cursor.launch, "time": ANY, "cwd": str(Path.cwd())}
    header["resumes"] = {"launch": "earlier", "records": 4}
    assert first == header | {
        "kind": "incident",
        "index": 0,
        "incident": json.loads(json.dumps(asdict(incident))),
        "step": 30,
        "place": incident.place,
        "places": [incident.place],
        "advice": "clamp it",
    }
    assert second == header | {
        "kind": "progress",
        "index": 1,
        "step": 30,
        "totals": {"clean": 0, "skipped": 1},
        "repaired": {},
        "by_place": {incident.place: {"skipped": 1}},
        "guard_seconds": 0,
        "total_seconds": 0,
        "steps": [],
        "loss": [],
        "gradient_norm": [],
        "shares": {},
        "state": None,
        "error": "",
    }


def test_the_shapes_of_the_records_need_neither_torch_nor_tensorboard():
    script = "import sys, gradguard.outputs.event_records; print({'torch', 'tensorboard'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_step_that_goes_backwards_erases_no_scalar():
    file = EventFile(FOLDER)
    file.add_progress(Progress(9, {"clean": 10}))
    file.add_progress(Progress(4, {"clean": 10, "rolled_back": 1}))
    points = stored("scalars")["gradguard/rolled_back_steps"]
    assert [(each.step, each.tensor_proto.float_val[0]) for each in points] == [(9, 0), (9, 1)]
    assert [each["step"] for each in records()] == [9, 4]


def test_a_new_file_sorts_after_one_from_a_faster_clock():
    FOLDER.mkdir()
    earlier = FOLDER / "events.out.tfevents.9000000000.zzz"
    earlier.touch()
    EventFile(FOLDER).add_incident(Incident(0, "skipped"))
    assert min(FOLDER.glob("events.*")) == earlier
    assert not earlier.read_bytes()


FULL_DISK = """
import resource, signal
from pathlib import Path
from gradguard.records.incident import Incident
from gradguard.outputs.events import EventFile

file = EventFile(Path("logs"))
file.add_incident(Incident(0, "skipped"))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (next(Path("logs").glob("events.*")).stat().st_size + 50, limits[1]))
try:
    file.add_incident(Incident(1, "skipped"))
except OSError:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.add_incident(Incident(2, "skipped"))
"""


def test_a_full_disk_costs_only_the_records_written_meanwhile():
    subprocess.run([sys.executable, "-c", FULL_DISK], check=True)
    assert [each["incident"]["step"] for each in records()] == [0, 2]
