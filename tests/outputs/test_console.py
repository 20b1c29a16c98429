import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import NAN, Guarded, Weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from gradguard import Culprit, GuardWarning, Incident
from gradguard.outputs import incident_log
from gradguard.outputs.text import describe
from gradguard.records.causes import advice_for

LOGS = Path("gradguard_logs")
SAMPLE_LOG = Path(__file__).parents[1] / "outputs/incidents_format_1.jsonl"


def train(kinds, key="x"):
    model = Weights([1.0, 1.0])
    guarded = Guarded(model)
    for kind in kinds:
        batch = {key: torch.tensor({".": [1.0, 4.0], "r": [0.0, 4.0], "x": [1.0, NAN]}[kind])}
        step(guarded, batch, key)
    return guarded.optimizer


def step(guarded, batch, key):
    def closure():
        guarded.optimizer.zero_grad()
        loss = (batch[key] * guarded.model.w).sqrt()[1]
        loss.backward()
        return loss

    guarded.optimizer.step(closure)


def records():
    return [
        json.loads(line, parse_constant=pytest.fail) for line in (LOGS / "incidents.jsonl").read_text().splitlines()
    ]


def events():
    return EventAccumulator(str(LOGS), size_guidance={"scalars": 0}).Reload()


def test_a_site_is_printed_once_and_then_counted(capsys):
    optimizer = train("r.rxxr")
    printed = capsys.readouterr().err
    assert (printed.count("GradGuard repaired"), printed.count("GradGuard skipped")) == (1, 1)
    for fact in ("step 0 (exact)", "test_console.py:", ".sqrt()", "discarded by getitem", "why", "did", "fix"):
        assert fact in printed
    rows = [line.split() for line in optimizer.summary().splitlines()[2:]]
    assert [(row[0], *row[-3:]) for row in rows] == [("sqrt", *"300"), ("input", *"002"), ("all", *"302")]


def test_the_log_has_every_incident():
    train("r.rxx")
    assert [(each["format"], each["step"], each["action"], each["fidelity"]) for each in records()] == [
        (1, 0, "repaired", "exact"),
        (1, 3, "skipped", None),
        (1, 4, "skipped", None),
    ]
    assert (records()[0]["culprits"][0]["op"], records()[1]["culprits"][0]["input"]) == ("sqrt", "batch['x']")


def test_a_stored_log_is_appended_to_and_its_fields_are_still_written():
    LOGS.mkdir()
    shutil.copy(SAMPLE_LOG, LOGS / "incidents.jsonl")
    stored = records()
    train("r")
    *old, new = records()
    assert old == stored
    assert stored[0].keys() <= new.keys()
    assert stored[0]["culprits"][0].keys() <= new["culprits"][0].keys()


def test_half_a_line_from_a_killed_run_does_not_spoil_the_next():
    LOGS.mkdir()
    (LOGS / "incidents.jsonl").write_text('{"format": 1, "st')
    train("x")
    assert json.loads((LOGS / "incidents.jsonl").read_text().splitlines()[1])["action"] == "skipped"


def test_tensorboard_gets_text_and_cumulative_scalars():
    train("r.rxx")
    read = events()
    assert [(each.step, each.value) for each in read.Scalars("gradguard/repaired_steps")] == [
        (0, 1),
        (3, 2),
        (4, 2),
    ]
    assert read.Scalars("gradguard/skipped_steps")[-1].value == 2
    texts = [read.Tensors(tag)[0].tensor_proto.string_val[0].decode() for tag in read.PluginTagToContent("text")]
    assert [text.split(":")[0].split()[1:4:2] for text in texts] == [
        ["repaired", "0"],
        ["skipped", "3"],
        ["skipped", "4"],
    ]


def test_the_users_text_stays_text(capsys):
    train("x", key="\n\n<img src=x> **bold** \x1b[2J")
    assert "\x1b" not in capsys.readouterr().err
    read = events()
    html = markdown_to_safe_html(
        read.Tensors(next(iter(read.PluginTagToContent("text"))))[0].tensor_proto.string_val[0]
    )
    assert "&lt;img src=x&gt; **bold**" in html


def test_a_log_that_cannot_be_written_costs_one_warning():
    LOGS.write_text("a file is in the way")
    with pytest.warns(GuardWarning, match="could not write") as caught:
        optimizer = train("rx.")
    assert (len(caught), len(optimizer.incidents)) == (1, 2)


def test_a_run_in_which_most_steps_are_observed_gets_one_warning():
    guarded = Guarded(Weights([1.0]))
    with pytest.warns(GuardWarning, match="12 of 23 steps so far were only observed") as caught:
        for step in range(30):
            guarded.step(lambda step=step: guarded.model.w.sum() + (NAN if step > 10 else 0))
    assert len(caught) == 1


def test_an_old_log_opens_with_the_cause_unknown_and_still_gets_advice():
    incidents = incident_log.read(SAMPLE_LOG)
    assert {each.cause for each in incidents} == {"unknown"}
    for incident in incidents:
        root = incident.culprits[0]
        assert (root.input or root.op) in advice_for(incident)


def test_rows_are_called_samples_only_if_they_may_be():
    def said(**known):
        bad = Culprit("input", input="x", count=2, shape=(8, 3), samples=(2, 5), bad_column=1, **known)
        op = Culprit("forward", op="log", count=2, shape=(8, 3), samples=(2, 5))
        return describe(Incident(0, "skipped", culprits=(bad, op), symptoms=("loss",), cause="input"))

    assert "in samples 2, 5, all in column 1; dataset indices 40, 7" in said(dataset_indices=(40, 7))
    rows = said(rows_are_samples=False)
    assert ("in rows 2, 5" in rows, "sample" in rows, "drop" in rows) == (True, False, False)


def test_an_empty_mean_says_what_was_empty():
    culprit = Culprit("forward", op="div", emptiness="the mask is empty")
    lines = describe(Incident(3, "skipped", culprits=(culprit,), symptoms=("loss",), cause="empty")).splitlines()
    assert lines[:2] == [
        "GradGuard skipped step 3: a mean over nothing gave non-finite loss",
        "  cause the mask is empty",
    ]


SCRIPT = """
import lightning as L, torch
from gradguard import GradGuard

class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(2))
    def training_step(self, x, index):
        return (x * self.w).sqrt()[0, 1]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

data = torch.utils.data.DataLoader(torch.tensor([[1.0, 4], [0, 4], [0, 4]]))
L.Trainer(callbacks=[GradGuard()], max_epochs=1, enable_checkpointing=False).fit(Task(), data)
"""


def test_a_report_does_not_break_the_progress_bar():
    Path("train.py").write_text(SCRIPT)
    output = subprocess.run([sys.executable, "train.py"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    # What a terminal shows of a line is what follows its last carriage return.
    shown = [line.rpartition("\r")[2] for line in output.stdout.decode().split("\n")]
    assert "GradGuard repaired step 1 (exact): a singular point gave non-finite gradients" in shown
    assert "  where sqrt at train.py:10, backward pass" in shown
    assert "GradGuard: 3 steps" in shown
    assert Path("lightning_logs/version_0/gradguard_logs/incidents.jsonl").exists()
