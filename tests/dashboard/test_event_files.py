import json
from dataclasses import replace
from pathlib import Path

import pytest
from harness import INF, NAN
from torch.utils.tensorboard import SummaryWriter

from dashboard.written import incident, launch, progress, raw_record, read_runs
from gradguard.dashboard.event_files import _records, read_folders
from gradguard.dashboard.reproducers import Reproducers
from gradguard.dashboard.views import incident_view, overview, run_view

SAMPLE = Path(__file__).with_name("format_1")


def stored_record(kind):
    """The sample's first record of this kind, which has none of the optional keys."""
    records = map(json.loads, _records(next(SAMPLE.iterdir())))
    return next(record for record in records if record["kind"] == kind)


def test_a_stored_file_of_format_1_opens():
    (run,) = read_runs(SAMPLE)
    view = run_view(run)
    assert (view["totals"], view["repaired"]) == ({"clean": 2, "repaired": 2, "skipped": 1}, {"exact": 2})
    assert [(each["step"], each["action"]) for each in view["incidents"]] == [(1, "repaired"), (3, "skipped")]
    assert (view["state"], view["lacks_beginning"]) == (None, False)
    assert view["curves"]["loss"][0] == [0, 1, 2, 3, 4]
    assert incident_view(run.entries[0], Reproducers(run, SAMPLE))["culprits"][0]["op"] == "sqrt"


def test_a_killed_runs_half_record_is_passed_over(tmp_path):
    path = launch(tmp_path, incident(1), incident(2))
    path.write_bytes(path.read_bytes()[:-30])
    (folder,) = read_folders(tmp_path).values()
    assert ([each.step for each in folder.records], folder.damaged) == ([1], 0)


def test_a_flipped_bit_is_reported(tmp_path):
    path = launch(tmp_path, incident(1), incident(2))
    path.write_bytes(path.read_bytes().replace(b'"step":2', b'"step":3'))
    folders = read_folders(tmp_path)
    assert [each.step for each in folders["."].records] == [1]
    assert "damaged" in overview(folders, [])["problems"][0]["message"]


@pytest.mark.parametrize("record", [[], {"format": "1"}, {"format": 1, "kind": "incident"}])
def test_a_malformed_record_spoils_no_other(tmp_path, record):
    launch(tmp_path, incident(1))
    raw_record(tmp_path, record)
    (folder,) = read_folders(tmp_path).values()
    assert (len(folder.records), folder.damaged) == (1, 1)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("incident", {"format": "2"}),
        ("incident", {"place": None}),
        ("incident", {"incident": {"step": 1}}),
        ("incident", {"resumes": {"launch": "earlier"}}),
        ("progress", {"totals": {"clean": "many"}}),
        ("progress", {"loss": [1.0]}),
        ("progress", {"loss": [1.0, "low"]}),
        ("progress", {"steps": [0, 2**70]}),
        ("progress", {"shares": {"here": {"steps": [1]}}}),
    ],
)
def test_a_record_with_one_bad_field_spoils_no_other(tmp_path, kind, change):
    launch(tmp_path, incident(1))
    raw_record(tmp_path, stored_record(kind) | change)
    (folder,) = read_folders(tmp_path).values()
    assert (len(folder.records), folder.damaged, folder.refusal) == (1, 1, None)


def test_keys_and_names_from_a_later_release_open(tmp_path):
    record = stored_record("incident") | {"later": 1}
    record["incident"] |= {"action": "postponed", "later": NAN}
    raw_record(tmp_path / "a", record)
    raw_record(tmp_path / "b", stored_record("progress") | {"state": "paused", "later": 1})
    first, second = read_runs(tmp_path)
    shown = incident_view(first.entries[0], Reproducers(first, tmp_path))
    assert (shown["action"], shown["later"], run_view(second)["state"]) == ("postponed", "NaN", "paused")


def test_non_finite_values_and_a_name_that_is_not_utf_8_come_back(tmp_path):
    skip = incident(0, culprits=(replace(incident(0).culprits[0], file="caf\udce9.py"),))
    points = [progress([step], loss, clean=1) for step, loss in enumerate([NAN, INF, -INF])]
    launch(tmp_path, skip, *points, replace(progress([3], skipped=1), by_place={skip.place: {"skipped": 1}}))
    (run,) = read_runs(tmp_path)
    assert list(map(str, run.loss.values)) == ["nan", "inf", "-inf", "1.0"]
    assert [run.entries[0].record.place] == list(run.counts.by_place) == [skip.place]


def test_links_are_followed_but_not_in_circles(tmp_path):
    launch(tmp_path / "scratch/run", incident(1))
    logs = tmp_path / "logs"
    logs.mkdir()
    for name, target in {"linked": "../scratch/run", "loop": ".", "dangling": "absent", "knot": "knot"}.items():
        (logs / name).symlink_to(target)
    assert list(read_folders(logs)) == ["linked"]


def test_other_files_are_ignored(tmp_path):
    with SummaryWriter(tmp_path / "logger") as writer:
        writer.add_text("gradguard/latest", "not a record")
    (tmp_path / "notes on tfevents.txt").write_text("these are not events at all")
    assert read_folders(tmp_path) == {}


def test_an_incident_that_lacks_a_field_which_the_counts_read_is_damaged(tmp_path):
    record = stored_record("incident")
    del record["incident"]["fidelity"]
    raw_record(tmp_path, record)
    (folder,) = read_folders(tmp_path).values()
    assert (folder.records, folder.damaged) == ([], 1)
