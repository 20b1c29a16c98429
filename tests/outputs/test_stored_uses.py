"""A checkpoint state that the first release wrote after one step on each fault of `six_uses.py`."""

import json
import shutil
import sys
import types
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import fit, loader

from gradguard import GradGuard

SAMPLE = Path(__file__).with_name("checkpoint_state_format_1_six_uses.json")
USES = ["mend", "immaterial", "mask_products", "watch", "dropped", "registered"]
POLICY = {
    "repair": {"accept": ["exact", "convention", "approximate"]},
    "registry": [{"target": "six_uses.Root", "replacement": "six_uses.safe_root"}],
    "reproducers": {"keep": 0},
}
X = torch.tensor([[0.3, 0.6, 0.0], [0.0, 0.0, 0.0], [0.7, 0.2, 0.6]])

# Compiled under a relative name too, since an incident's stack goes out to `training_step`.
TASK = """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.w, self.gradients = torch.nn.Parameter(torch.tensor([0.9, 1.1, 0.7])), {}

    def training_step(self, batch, index):
        return FAULTS[batch["use"]](self.w, batch["x"])

    def on_train_batch_end(self, outputs, batch, index):
        self.gradients[batch["use"]] = self.w.grad.clone()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)
"""


def users_code():
    shutil.copy(Path(__file__).with_name("six_uses.py"), "six_uses.py")
    module = types.ModuleType("six_uses")
    module.L = L
    exec(compile(Path("six_uses.py").read_text(), "six_uses.py", "exec"), vars(module))
    exec(compile(TASK, "task.py", "exec"), vars(module))
    return module


def assert_holds(found, stored):
    """A later release may add keys, at any depth."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored


def by_site(state):
    """Sites and their uses are sets."""
    sites = {json.dumps(each["site"], sort_keys=True): each | {"uses": sorted(each["uses"])} for each in state["sites"]}
    return state | {"sites": sites}


def test_every_stored_field_comes_back():
    guard, stored = GradGuard(POLICY), json.loads(SAMPLE.read_text())
    assert {use for site in stored["sites"] for use in site["uses"]} == set(USES)
    guard.load_state_dict(json.loads(SAMPLE.read_text()))
    assert_holds(by_site(guard.state_dict()), by_site(stored))
    fidelities = ["exact", "convention", "exact", "exact", "approximate", "exact"]
    assert [(each.action, each.fidelity) for each in guard.incidents] == [("repaired", each) for each in fidelities]
    rules = {rule for swap in guard.swaps for rule in swap.rules}
    assert rules == {"discarded", "immaterial", "planted", "dropped", "registered"}


def resumed(user, state):
    data = [{"use": use, "x": X} for use in USES]
    fit(user.Task(), [{"use": "mend", "x": X + 1}]).save_checkpoint("run.ckpt")
    torch.save(torch.load("run.ckpt") | {"callbacks": {"GradGuard": state}}, "run.ckpt")
    task, guard = user.Task(), GradGuard(POLICY)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(callbacks=[guard], max_epochs=2, accelerator="cpu", **quiet).fit(task, loader(data), ckpt_path="run.ckpt")
    return task, guard


@pytest.fixture
def user(monkeypatch):
    monkeypatch.setitem(sys.modules, "six_uses", users_code())
    return sys.modules["six_uses"]


def test_a_resumed_run_mends_each_fault_as_by_hand_without_a_new_incident(user):
    task, guard = resumed(user, json.loads(SAMPLE.read_text()))
    assert len(guard.incidents) == len(USES)
    for use in USES:
        w = task.w.detach().requires_grad_()
        assert not torch.autograd.grad(user.FAULTS[use](w, X), w)[0].isfinite().all(), "it must be broken to begin with"
        torch.testing.assert_close(task.gradients[use], torch.autograd.grad(user.BY_HAND[use](w, X), w)[0])
