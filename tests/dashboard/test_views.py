import shutil

import pytest

from dashboard.written import PLACE, clock_at, incident, launch, progress, read_runs
from gradguard.dashboard.views import curves_view, run_view
from gradguard.outputs import events


def views(log_dir):
    return [run_view(each) for each in read_runs(log_dir)]


def test_a_resume_continues_its_run_and_keeps_the_incidents_it_redid(tmp_path):
    launch(tmp_path, incident(1), incident(4), progress(range(6), clean=4, skipped=2), incident(5, "halted"))
    launch(tmp_path, progress(range(3, 5), loss=7.0, clean=4, skipped=1))
    (view,) = views(tmp_path)
    assert (view["resumes"], view["halted_at"], view["totals"]) == (1, None, {"clean": 4, "skipped": 1})
    assert [(each["step"], each["redone"]) for each in view["incidents"]] == [(1, False), (4, True), (5, True)]
    assert view["curves"]["loss"] == [[0, 1, 2, 3, 4], [1, 1, 1, 7, 7]]


def test_a_second_start_in_one_folder_is_another_run(tmp_path):
    launch(tmp_path, incident(1), progress(range(3), clean=2, skipped=1))
    launch(tmp_path, progress(range(5), clean=5))
    assert [(each["attempt"], each["totals"], each["incident_count"]) for each in views(tmp_path)] == [
        (1, {"clean": 2, "skipped": 1}, 1),
        (2, {"clean": 5}, 0),
    ]


def test_a_killed_runs_last_incidents_are_counted(tmp_path):
    repair = incident(4, "repaired", fidelity="exact")
    launch(tmp_path, incident(1), progress(range(3), clean=2, skipped=1), incident(3), repair)
    (view,) = views(tmp_path)
    assert (view["totals"], view["repaired"]) == ({"clean": 2, "skipped": 2, "repaired": 1}, {"exact": 1})
    assert [(each["place"], each["steps"]) for each in view["sites"]] == [(PLACE, {"skipped": 2, "repaired": 1})]


def test_a_copied_file_counts_once(tmp_path):
    path = launch(tmp_path, incident(1), progress(range(3), clean=2, skipped=1))
    shutil.copy(path, f"{path}.bak")
    assert [each["incident_count"] for each in views(tmp_path)] == [1]


@pytest.mark.parametrize(
    ("symptoms", "poisoned_at"), [(("loss",), None), (("spike",), None), (("loss", "gradients"), 3)]
)
def test_only_an_observed_bad_gradient_poisons_a_run(tmp_path, symptoms, poisoned_at):
    launch(tmp_path, incident(3, "observed", symptoms=symptoms))
    assert views(tmp_path)[0]["poisoned_at"] == poisoned_at


def test_a_run_is_silent_once_it_has_paused_for_much_longer_than_before(tmp_path):
    for name, moments in {"brisk": (0, 5, 10), "validating": (-1000, 5, 10)}.items():
        file = events.EventFile(tmp_path / name)
        for moment in moments:
            with clock_at(moment):
                file.add_progress(progress([0], state="running", clean=1))
    states = [[run.last.state_at(moment) for moment in (60, 1000, 4000)] for run in read_runs(tmp_path)]
    assert states == [["running", "silent", "silent"], ["running", "running", "silent"]]


def test_a_zoom_gets_every_step_back(tmp_path):
    launch(tmp_path, progress(range(10_000), clean=10_000))
    (run,) = read_runs(tmp_path)
    assert len(curves_view(run)["loss"][0]) <= 2002
    assert curves_view(run, 499.5, 600.5)["loss"][0] == list(range(500, 601))
