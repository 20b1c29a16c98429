"""What a reproducer holds, and that its step comes back from it."""

import collections
import dataclasses
import enum
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Guarded, Weights, fit
from tasks import Task, batches
from torch import nn

import gradguard
from gradguard import GradGuard, GuardWarning
from gradguard.outputs.reproducer import file as reproducer
from gradguard.outputs.reproducer import plain_data
from gradguard.outputs.reproducer.whole_files import write_whole

SAMPLE = Path(__file__).with_name("format_1.ggrepro")


@pytest.mark.parametrize(
    "options", [{}, {"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}, {"precision": "64-true"}]
)
def test_a_repaired_and_a_skipped_step(options):
    guard = GradGuard()
    fit(Task(dropout=0.3), batches("...r.x"), guard, **options)
    repaired, skipped = guard.incidents
    for incident in guard.incidents:
        assert gradguard.replay(incident.reproducer, Task(dropout=0.3)).culprits[0].place == incident.place
    fixed = gradguard.replay(repaired.reproducer, Task(by_hand=True, dropout=0.3))
    assert (fixed.reproduced, fixed.gradient_matches, fixed.difference) == (False, True, 0)
    assert gradguard.replay(skipped.reproducer, Task(by_hand=True)).reproduced


def test_a_plain_loop():
    model, x = Weights([1.0, 3.0]), torch.tensor([0.0, 4.0])
    guarded = Guarded(model)

    def closure():
        guarded.optimizer.zero_grad()
        loss = (x * model.w).sqrt()[1]
        loss.backward()
        return loss

    guarded.optimizer.step(closure)
    path = guarded.optimizer.incidents[0].reproducer
    assert gradguard.replay(path, Weights([0.0, 0.0]), lambda m, seen: (seen["x"] * m.w).sqrt()[1]).reproduced
    assert gradguard.replay(path, Weights([0.0, 0.0]), lambda m, seen: (seen["x"] * m.w)[1].sqrt()).gradient_matches
    with pytest.raises(ValueError, match="pass `loss`"):
        gradguard.replay(path, Weights([0.0, 0.0]))


@pytest.mark.parametrize(("keep", "saved"), [(0, []), (1, [0]), (3, [0, 1])])
def test_only_a_sites_first_incident_up_to_the_limit(keep, saved):
    guard = GradGuard({"reproducers": {"keep": keep}})
    fit(Task(), batches("rxxr"), guard)
    assert [each.step for each in guard.incidents if each.reproducer] == saved
    assert len(list(Path().rglob("*.ggrepro"))) == len(saved)


def test_a_full_disk_costs_a_warning_and_leaves_no_file(monkeypatch):
    def save(content, path):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    guard = GradGuard()
    with pytest.warns(GuardWarning, match="No space left"):
        fit(Task(), batches("r."), guard)
    assert (guard.incidents[0].action, guard.incidents[0].reproducer) == ("repaired", None)
    assert list(Path("gradguard_logs/reproducers").iterdir()) == []


def test_the_stored_sample_opens():
    assert gradguard.replay(SAMPLE, Task(dropout=0.3)).culprits[0].op == "log"
    assert gradguard.replay(SAMPLE, Task(by_hand=True, dropout=0.3)).gradient_matches


class Writes:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"format": 2}, path), "has format 2.*upgrade"),
        (lambda path: torch.save({"format": 1, "incident": Writes()}, path), "not a GradGuard reproducer"),
        (lambda path: path.write_bytes(pickle.dumps([1], 2)), "not a GradGuard reproducer"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:999]), "or is damaged"),
        (lambda path: path.touch(), "or is damaged"),
    ],
)
def test_a_file_that_cannot_be_used(write, message):
    write(Path("bad.ggrepro"))
    with pytest.raises(ValueError, match=message):
        gradguard.replay("bad.ggrepro", Task())
    assert not Path("ran").exists()


def test_another_model_is_refused():
    other = Task()
    other.net[3] = nn.Linear(4, 2)
    with pytest.raises(ValueError, match=r"`net.3.weight` has shape \(2, 4\), and the reproducer \(1, 4\)"):
        gradguard.replay(SAMPLE, other)


Pair = collections.namedtuple("Pair", "left right")
Split = enum.Enum("Split", "TRAIN")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    pair: Pair


class Mapping(collections.UserDict):
    pass


def test_batches_of_every_shape_come_back():
    batch = Mapping({3: Slotted(Pair("a", [None, 1.5])), "split": Split.TRAIN, "array": np.int16(7), "path": Path("p")})
    torch.save(plain_data.encode([batch, torch.arange(10**6)[:2]]), "batch.pt")
    loaded, view = plain_data.decode(torch.load("batch.pt", weights_only=True))
    assert (loaded, type(loaded), loaded[3].pair.left, view.tolist()) == ({**batch, "path": "p"}, Mapping, "a", [0, 1])
    assert Path("batch.pt").stat().st_size < 10_000


@pytest.mark.parametrize(
    ("gpus", "recorded", "used"),
    [(1, "cuda:3", "cuda:0"), (4, "cuda:3", "cuda:3"), (0, "cuda:3", "cpu"), (1, "xla:1", "cpu")],
)
def test_tensors_go_to_a_device_that_this_machine_has(monkeypatch, gpus, recorded, used):
    with monkeypatch.context() as writer:
        writer.setattr(torch.serialization, "location_tag", lambda storage: recorded)
        torch.save({"format": 1, "weights": torch.arange(3)}, "far.ggrepro")
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.serialization, "default_restore_location", lambda data, to: asked.append(to) or data)
    assert (reproducer.load("far.ggrepro")["weights"].tolist(), asked) == ([0, 1, 2], [used])


def test_a_kill_during_a_write_leaves_nothing():
    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        pytest.skip("this file system has no nameless files")
    script = "import os, pathlib; from gradguard.outputs.reproducer.whole_files import write_whole\n"
    script += "write_whole(pathlib.Path('a.ggrepro'), lambda to: (to.write_text('half'), os.kill(os.getpid(), 9)))"
    assert (subprocess.run([sys.executable, "-c", script]).returncode, os.listdir()) == (-9, [])


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_the_next_write_removes_what_a_kill_left_but_not_a_write_in_progress(monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    for name in ("killed.partial", "live.partial"):
        Path(name).touch()
    os.utime("killed.partial", (0, 0))
    writes = []
    write_whole(Path("a.ggrepro"), lambda to: writes.append(to.write_text("whole")))
    assert (sorted(os.listdir()), Path("a.ggrepro").read_text(), writes) == (
        ["a.ggrepro", "live.partial"],
        "whole",
        [5],
    )


def test_none_is_overwritten_after_another_was_deleted():
    def saved_by_a_new_run():
        model = Weights([0.0])
        return Path(Guarded(model).step(lambda: model.w.log().sum()).incident.reproducer)

    first, second, third = (saved_by_a_new_run() for _ in range(3))
    second.unlink()
    assert saved_by_a_new_run() not in (first, third)
