from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from dashboard.written import incident, launch, raw_record, read_runs
from gradguard.dashboard import records
from gradguard.dashboard.event_files import read_folders
from gradguard.dashboard.reproducers import Reproducers
from gradguard.dashboard.views import incident_view, overview, run_view
from gradguard.outputs import events

SAMPLE = Path(__file__).with_name("format_1")


def test_the_reader_and_the_writer_agree():
    read = records.NEWEST_FORMAT, records.PLUGIN_NAME, records.LATEST_TAG
    assert read == (events.FORMAT, events.PLUGIN_NAME, events.LATEST_TAG)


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
