"""Resuming from a checkpoint."""

import json
import runpy
import shutil
import subprocess
import sys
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
