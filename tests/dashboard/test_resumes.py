"""Which launches make one run, and which of their records stand."""

import shutil

import pytest

from dashboard.written import incident, launch, progress, read_runs, write
from gradguard.dashboard.views import run_view
from gradguard.outputs.events import EventFile


@pytest.fixture
def checkpoint(tmp_path):
    """Saved after step 3 of a run that was killed at step 5."""
    file = EventFile(tmp_path / "version_0")
    saved = write(file, incident(1), progress(range(4), state="running", clean=3, skipped=1))
    write(file, incident(5), progress([4, 5], state="running", clean=4, skipped=2))
    return saved


def resume(folder, checkpoint, state="finished"):
    return write(EventFile(folder, checkpoint), incident(4), progress([4, 5, 6], 7.0, state, clean=5, skipped=2))


def stories(log_dir):
    """For each run its launches' folders, and the steps of its standing and of its undone incidents."""
    return [
        (
            [each.folder for each in run.launches],
            [each.record.step for each in run.standing],
            [each.record.step for each in run.entries if each.redone],
        )
        for run in read_runs(log_dir)
    ]


@pytest.mark.parametrize("folder", ["version_0", "version_2", "elsewhere/deeper"])
def test_a_resume_joins_the_start_that_wrote_its_checkpoint(tmp_path, checkpoint, folder):
    launch(tmp_path / "version_0", progress(range(9), state="finished", clean=9))
    resume(tmp_path / folder, checkpoint)
    assert stories(tmp_path) == [(["version_0", folder], [1, 4], [5]), (["version_0"], [], [])]
    view = run_view(read_runs(tmp_path)[0])
    assert (view["id"], view["state"], view["totals"]) == ("1:version_0", "finished", {"clean": 5, "skipped": 2})
    assert view["curves"]["loss"] == [list(range(7)), [1, 1, 1, 1, 7, 7, 7]]


def test_a_resume_of_a_resume_is_still_one_run(tmp_path, checkpoint):
    second = resume(tmp_path / "b", checkpoint, "running")
    write(EventFile(tmp_path / "a", second), incident(7))
    assert stories(tmp_path) == [(["version_0", "b", "a"], [1, 4, 7], [5])]
    assert read_runs(tmp_path)[0].counts.totals == {"clean": 5, "skipped": 3}


def test_a_try_that_came_to_nothing_is_undone_whole(tmp_path, checkpoint):
    resume(tmp_path / "version_1", checkpoint, "crashed")
    resume(tmp_path / "version_2", checkpoint)
    assert stories(tmp_path) == [(["version_0", "version_1", "version_2"], [1, 4], [5, 4])]


def test_two_finished_resumes_of_one_checkpoint_are_two_runs(tmp_path, checkpoint):
    for name in ("a", "b"):
        resume(tmp_path / name, checkpoint)
    assert stories(tmp_path) == [(["version_0", "b"], [1, 4], [5]), (["version_0", "a"], [1, 4], [5])]


def test_a_run_that_goes_on_beside_its_resume_keeps_its_steps(tmp_path):
    original = EventFile(tmp_path / "a")
    resume(tmp_path / "b", write(original, progress(range(4), state="running", clean=4)))
    write(original, incident(5))
    assert stories(tmp_path) == [(["a"], [5], []), (["a", "b"], [4], [5])]


def test_a_copy_of_the_logs_is_linked_within_itself(tmp_path, checkpoint):
    resume(tmp_path / "version_1", checkpoint)
    for name in ("version_0", "version_1"):
        shutil.copytree(tmp_path / name, tmp_path / "backup" / name)
    linked = [folders for folders, _, _ in stories(tmp_path)]
    assert linked == [["backup/version_0", "backup/version_1"], ["version_0", "version_1"]]


def test_a_resume_whose_origin_is_gone_joins_no_other_start(tmp_path, checkpoint):
    shutil.rmtree(tmp_path / "version_0")
    launch(tmp_path / "version_1", progress(range(9), clean=9))
    resume(tmp_path / "version_1", checkpoint)
    assert [run_view(each)["lacks_beginning"] for each in read_runs(tmp_path)] == [False, True]
