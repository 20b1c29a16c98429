"""Resuming from a checkpoint."""

import json
import runpy
import shutil
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path
from unittest.mock import Mock

import lightning as L
import pytest
import torch
from harness import fit, loader
from tasks import Task, actions, batches

from gradguard import GradGuard, GuardWarning, is_replaying

SAMPLE = Path(__file__).with_name("checkpoint_state_format_1.json")
SOURCE = "def log_of(y, gain):\n    return y.log()[gain > 0]\n"


class Edited(Task):
    def __init__(self, source=SOURCE):
        super().__init__()
        Path("own.py").write_text(source)
        self.log_of, self.replays = runpy.run_path(str(Path("own.py").absolute()))["log_of"], Mock()

    def loss(self, x, gain):
        if is_replaying():
            self.replays()
        y = self.net(x).sigmoid() * gain
        self.error(y, gain)
        return -self.log_of(y, gain).sum()


def resumed(task, kinds):
    guard = GradGuard()
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    L.Trainer(callbacks=[guard], max_epochs=2, accelerator="cpu", **options).fit(
        task, loader(batches(kinds)), ckpt_path="run.ckpt"
    )
    return guard


@pytest.fixture
def first_run():
    guard = GradGuard()
    fit(Edited(), batches(".rx"), guard).save_checkpoint("run.ckpt")
    return guard


def test_swaps_counts_and_incidents_go_on(first_run):
    task = Edited()
    guard = resumed(task, "r..")
    assert guard.incidents == first_run.incidents
    assert (task.replays.call_count, guard.swaps[0].mended_steps) == (0, 2)
    assert guard.summary().split()[-4:] == ["3", "2", "0", "1"]
    whole = Edited()
    fit(whole, batches(".rx") + batches("r.."), GradGuard())
    torch.testing.assert_close(task.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_it_holds_no_source_and_resumes_without_the_log(first_run):
    (repaired, skipped), stored = first_run.incidents, Path("run.ckpt").read_bytes()
    assert repaired.culprits[0].expression.encode() not in stored and skipped.reason.encode() not in stored
    shutil.rmtree("gradguard_logs")
    guard = resumed(Edited(), "r..")
    assert (actions(guard), guard.swaps[0].mended_steps) == (actions(first_run), 2)


def test_a_swap_whose_source_changed_is_dropped_with_a_notice(first_run):
    with pytest.warns(GuardWarning, match=r"dropped the swap of log at .*own\.py:2"):
        guard = resumed(Edited(SOURCE.replace("y.log()[gain > 0]", "y[gain > 0].log()")), "r..")
    assert (guard.swaps, actions(guard)) == ((), actions(first_run))


def test_it_loads_with_weights_only_and_without_gradguard(first_run):
    script = "import sys, torch; sys.modules['gradguard'] = None\n"
    script += "print(*torch.load('run.ckpt', weights_only=True)['callbacks'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["GradGuard"]


def test_the_state_stays_bounded():
    guard, sizes = GradGuard({"skip": {"max_consecutive": 1000, "max_share": 1}}), []
    for _ in range(2):
        fit(Edited(), batches("x") * 110, guard)
        sizes.append(len(json.dumps(guard.state_dict())))
    assert (len(guard.incidents), sizes[1] < 1.01 * sizes[0]) == (220, True)


def test_the_stored_sample_opens_whole():
    guard, stored = GradGuard(), json.loads(SAMPLE.read_text())
    guard.load_state_dict(stored)
    assert (actions(guard), str(guard.swaps[0].site)) == ([(1, "repaired"), (2, "skipped")], "log at own.py:2")
    assert guard.state_dict() == stored


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        GradGuard().load_state_dict({"format": 2})


def changed_sample(field, value):
    """The stored sample with this value at a path such as `sites.0.swap`. An ellipsis deletes the field."""
    state = json.loads(SAMPLE.read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in field.split("."))
    owner = reduce(getitem, parents, state)
    if value is ...:
        del owner[last]
    else:
        owner[last] = value
    return state


def saved_again(state):
    guard = GradGuard()
    guard.load_state_dict(state)
    return guard.state_dict()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("cursor", {"launch": "earlier", "records": 0}),
        ("log_folders", ["caf\udce9"]),
        ("tests_gradients", True),
        ("recent_norms", [[0, [1.5, 2.0]], [2, [0.25]]]),
        ("lr_factor", 0.5),
        ("by_place", {"log at caf\udce9.py:2": {"repaired": 1}}),
        ("sites.0.site.column", 0),
        ("sites.0.swap", None),
    ],
)
def test_optional_and_unusual_values_come_back(field, value):
    state = changed_sample(field, value) | {"incidents": []}  # with `log_folders`, they would lose their source
    assert saved_again(state) == state


@pytest.mark.parametrize(("field", "value"), [("format", ...), ("cursor", None), ("lr_factor", 1), ("later", 1)])
def test_what_says_nothing_opens_and_is_left_out(field, value):
    assert saved_again(changed_sample(field, value)) == json.loads(SAMPLE.read_text())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("format", "one"),
        ("sites", ...),
        ("sites.0.site.line", "second"),
        ("sites.0.uses", ["no such use"]),
        ("sites.0.swap.place", ...),
        ("totals.clean", None),
        ("seconds", [1.0, 2.0, 3.0]),
        ("cursor", 7),
        ("lr_factor", "half"),
        ("incidents.1", {"format": 1}),
    ],
)
def test_a_damaged_state_is_refused_by_the_name_of_its_field(field, value):
    with pytest.raises(ValueError, match=f"^this checkpoint's GradGuard state is damaged: {field}: "):
        GradGuard().load_state_dict(changed_sample(field, value))


def test_an_incident_of_a_newer_format_is_not_called_damaged():
    with pytest.raises(ValueError, match=r"^the incident has format 2"):
        GradGuard().load_state_dict(changed_sample("incidents.0.format", 2))
