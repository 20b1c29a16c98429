"""The routes, on a real TensorBoard with each of its loaders."""

import json
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest

from dashboard.serving import eventually, tensorboard
from dashboard.training import RUNS
from dashboard.written import incident, launch, progress, raw_record
from gradguard import Incident
from gradguard.outputs.events import EventFile

# Two on each step, and then a resume that goes back to step 1000.
CROWD = [each // 2 for each in range(3000)], list(range(1000, 3000))


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowd")
    for steps in CROWD:
        launch(folder, *map(incident, steps))
    return folder


@pytest.fixture(scope="module", params=["true", "false"], ids=["fast loader", "python loader"])
def board(request, logs, crowd, tmp_path_factory):
    logdir = shutil.copytree(logs, tmp_path_factory.mktemp("board") / "logs")
    shutil.copytree(crowd, logdir / "crowd")
    raw_record(logdir / "future", {"format": 2})
    with tensorboard(logdir, f"--load_fast={request.param}", "--path_prefix=/behind/proxy") as board:
        eventually(lambda: len(board.get("runs")["runs"]) == RUNS + 1 and board.get("runs")["problems"])
        yield board


def steps_of(board, run):
    return [each["step"] for each in board.get("incidents", run=run) or []]


def test_the_tab_is_listed(board):
    listed = json.loads(board.request("data/plugins_listing")[1])["gradguard"]
    assert (listed["tab_name"], listed["enabled"]) == ("GradGuard", True)


def test_incidents_have_the_public_field_names(board):
    first, *_ = board.get("incidents", run="mixed/gradguard_logs")
    assert list(first) == [each.name for each in fields(Incident)]
    assert (first["step"], first["action"], first["culprits"][0]["input"]) == (5, "skipped", "batch['x']")
    assert board.get("incidents", run="healthy/gradguard_logs") == []


def test_none_of_5000_incidents_is_lost(board):
    eventually(lambda: len(steps_of(board, "crowd")) >= 5000)
    assert steps_of(board, "crowd") == CROWD[0] + CROWD[1]
    assert len(json.loads(board.request("data/plugin/text/tags")[1])["crowd"]) == 5000


def test_two_guards_and_a_resume_are_followed_live(board):
    folder = board.logdir / "live"
    first, second = EventFile(folder), EventFile(folder)
    for count, (file, step) in enumerate([(first, 8), (second, 9), (first, 10)], start=1):
        file.add_incident(incident(step))
        eventually(lambda count=count: len(steps_of(board, "live")) == count)
    launch(board.logdir / "elsewhere", incident(2), progress(range(2, 4), clean=3, skipped=1))
    shutil.move(max((board.logdir / "elsewhere").iterdir()), folder / "events.out.tfevents.9999999999.resumed")
    eventually(lambda: len(steps_of(board, "live")) == 4)
    assert sorted(steps_of(board, "live")) == [2, 8, 9, 10]


def test_a_newer_format_is_refused_and_the_other_runs_still_show(board):
    status, body = board.request("data/plugin/gradguard/incidents", run="future")
    assert status == 400
    assert "format 2" in body and "Upgrade" in body
    assert [each["folder"] for each in board.get("runs")["problems"]] == ["future"]


@pytest.mark.parametrize(
    ("route", "query", "status"),
    [
        ("incidents", {}, 400),
        ("incidents", {"run": "absent"}, 404),
        ("incidents", {"run": "../logs/mixed/gradguard_logs"}, 404),
        ("run", {"id": "9:mixed/gradguard_logs"}, 404),
        ("incident", {"id": "1:mixed/gradguard_logs", "position": "-1"}, 404),
        ("incident", {"id": "1:mixed/gradguard_logs", "position": "many"}, 404),
        ("static/../plugin.py", {}, 404),
        ("static/vendor/LICENSE", {}, 404),
    ],
)
def test_a_bad_request_is_refused(board, route, query, status):
    assert board.request(f"data/plugin/gradguard/{route}", **query)[0] == status


BROKEN = """
import sys
sys.modules["gradguard.dashboard.plugin"] = None
from tensorboard import default, program
from tensorboard.backend.application import TensorBoardWSGIApp
from werkzeug.test import Client

board = program.TensorBoard(default.get_plugins())
board.configure(logdir=".")
listing = Client(TensorBoardWSGIApp(board.flags, board.plugin_loaders)).get("/data/plugins_listing").json
print("scalars" in listing, "gradguard" in listing)
"""


def test_a_broken_plugin_leaves_tensorboard_working():
    result = subprocess.run([sys.executable, "-c", BROKEN], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["True", "False"]
    assert "GradGuardLoader" in result.stderr


def test_tensorboard_does_not_wait_for_torch():
    script = "import sys, gradguard.dashboard.plugin, gradguard.dashboard.export; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
