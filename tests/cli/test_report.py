import json
import subprocess
import sys
from pathlib import Path

import pytest
from user_code import FAULTY, git_apply, incident_in, load, value_and_gradient, write_loss

from gradguard import Culprit, Incident
from gradguard.cli import main
from gradguard.outputs import incident_log


def skip(step, key="x"):
    return Incident(step, "skipped", culprits=(Culprit("input", input=key),), symptoms=("loss",))


@pytest.fixture
def two_runs():
    incident_log.append(Path("runs/version_0/gradguard_logs"), skip(1, "\x1b[2Jy"))
    for step in (3, 9):
        incident_log.append(Path("runs/version_1/gradguard_logs"), skip(step))


def test_sites_are_listed_by_frequency_as_plain_text(two_runs, capsys):
    assert main(["report", "runs"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("3 incidents at 2 sites, in 2 logs\n\n== input x: 2 skipped; steps 3 to 9\n")
    assert "== input \\x1b[2Jy: 1 skipped; step 1\n" in printed
    assert "\x1b" not in printed


def test_json_holds_every_incident(two_runs, capsys):
    assert main(["report", "runs", "--json"]) == 0
    site = json.loads(capsys.readouterr().out)["sites"][0]
    assert (site["place"], site["actions"]) == ("input x", {"skipped": 2})
    assert [incident_log.from_record(each) for each in site["incidents"]] == [skip(3), skip(9)]


def test_causes_and_each_runs_dataset_indices_are_listed(two_runs, capsys):
    for step, indices in enumerate([range(30, 50), (7, 31)]):
        culprit = Culprit("input", input="x", dataset_indices=tuple(indices))
        incident_log.append(
            Path("runs/version_1/gradguard_logs"), Incident(step, "skipped", None, (culprit,), cause="input")
        )
    assert main(["report", "runs"]) == 0
    lines, pasted = capsys.readouterr().out.splitlines(), {}
    assert lines[1] == "Causes: 2 input, 3 unknown"
    exec(lines[-1], pasted)
    assert pasted["bad_indices"] == {7, *range(30, 50)}
    assert main(["report", "runs", "--json"]) == 0
    assert [log["dataset_indices"] for log in json.loads(capsys.readouterr().out)["logs"]] == [[], [7, *range(30, 50)]]


def test_a_second_line_that_fails_in_the_same_step_is_listed(capsys):
    incident_in(write_loss("a = torch.where(x > 0, y.log(), 0)\nreturn (a + torch.where(x > 0, 1 / y, 0)).sum()"))
    assert main(["report", "."]) == 0
    head, first, second = capsys.readouterr().out.split("\n== ")
    assert head.startswith("1 incident at 2 sites")
    assert first.startswith("log at model.py:7: 1 repaired") and "before `log`" in first
    assert second.startswith("div at model.py:8: 1 repaired") and "before `div`" in second
    assert main(["report", ".", "--json"]) == 0
    assert ["`div`" in each["advice"] for each in json.loads(capsys.readouterr().out)["sites"]] == [False, True]


def test_it_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(incident_log, "MAX_FILE_BYTES", 1)
    for step in range(5):
        incident_log.append(Path("logs"), skip(step))
    with open("logs/incidents.jsonl", "a") as log:
        log.write('{"format": 1, "st')
    assert main(["report", "logs"]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("3 incidents")
    assert "1 damaged line" in printed.err
    assert "middle of the run are missing" in printed.err


def test_a_run_without_incidents_is_no_error(capsys):
    assert main(["report", "."]) == 0
    assert "No incidents" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "message"), [("gone", "does not exist"), ("notes.txt", "not an incident log"), (".", "format 7")]
)
def test_bad_input_fails_with_its_cause(path, message, capsys):
    Path("notes.txt").write_text("hello")
    Path("incidents.jsonl").write_text('{"format": 7}\n')
    assert main(["report", path]) == 1
    assert message in capsys.readouterr().err


def test_the_patch_pipes_into_git_and_the_advice_does_not():
    incident_in(write_loss("return torch.where(x > 0, y.log(), 0).sum()"))
    incident_in(write_loss("return y.log().sum()", "hopeless.py"))
    command = [Path(sys.executable).with_name("gradguard"), "report", ".", "--patch"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert b"No patch for log at hopeless.py:7" in result.stderr
    assert b"advice: keep the argument positive" in result.stderr
    git_apply(result.stdout)
    assert value_and_gradient(load("model.py").loss, FAULTY)[1].tolist() == pytest.approx([3 / 0.9, 3 / 1.1, 3 / 0.7])


def test_it_states_the_limit_that_a_line_is_over(monkeypatch, capsys):
    monkeypatch.setattr(incident_log, "MAX_LINE_BYTES", 2**20)
    Path("incidents.jsonl").write_text("x" * 2**21)
    assert main(["report", "."]) == 0
    assert "left out 1 damaged line, 1 for being over 1 MB" in capsys.readouterr().err


def test_a_field_of_a_million_characters_is_shown(capsys):
    """At this length, a search that starts afresh at each character would not end."""
    long = "x" * 10**6
    culprit = Culprit("forward", op="log", file=f"/lib/site-packages/{long}.py", line=1, expression=long)
    incident_log.append(Path("logs"), Incident(0, "skipped", culprits=(culprit,), reproducer=long))
    assert main(["report", "logs"]) == main(["report", "logs", "--patch"]) == 0
    assert f"== log at {long}.py:1: 1 skipped" in capsys.readouterr().out
