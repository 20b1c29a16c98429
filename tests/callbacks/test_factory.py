"""The guard that a Trainer gets from Lightning's entry points, when `gradguard run` has asked for one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from harness import fit, loader
from tasks import Task, Training, actions, batches, everything

from gradguard import GradGuard, GuardedOptimizer, GuardWarning
from gradguard.loops import request

ROOT = Path(__file__).parents[2]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def scripts_find_the_tasks(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))


@pytest.fixture
def ask(monkeypatch):
    monkeypatch.setenv(request._VARIABLE, "")  # so that it is removed afterwards
    request.Request({}, None).publish()
    return lambda policy, log_dir: request.Request(policy, log_dir).publish()


def guards_of(trainer):
    return [each for each in trainer.callbacks if isinstance(each, GradGuard)]


class Older(Training, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize(("package", "make"), [(L, Task), (pytorch_lightning, Older)])
def test_a_trainer_is_guarded_on_request(package, make, ask, tmp_path):
    expected = everything(fit(Task(by_hand=True), batches(".r")))
    ask({"reproducers": False}, str(tmp_path / "asked"))
    trainer = fit(make(), batches(".rx"), package=package)
    torch.testing.assert_close(everything(trainer), expected)
    assert list(map(actions, guards_of(trainer))) == [[(1, "repaired"), (2, "skipped")]]
    assert [each.parent for each in tmp_path.rglob("incidents.jsonl")] == [tmp_path / "asked/gradguard_logs"]
    assert not list(tmp_path.rglob("*.ggrepro")) and len(trainer.callbacks) == 2


def test_it_stands_down_beside_the_users_guard(ask):
    class Configures(Task):
        def configure_callbacks(self):
            return own

    for make, listed in ((Task, True), (Configures, False)):
        own = GradGuard()
        assert guards_of(fit(make(), batches(".r"), *[own] * listed)) == [own]
        assert actions(own) == [(1, "repaired")]


def test_it_stands_down_beside_a_guarded_optimizer(ask):
    class Wraps(Task):
        def configure_optimizers(self):
            return GuardedOptimizer(torch.optim.SGD(self.parameters(), 0.1), self)

    trainer = fit(Wraps(), batches(".r"))
    assert (guards_of(trainer), actions(trainer.optimizers[0])) == ([], [(1, "repaired")])
    assert "run" not in vars(trainer.fit_loop)


def test_trainers_that_share_a_list_of_callbacks_each_get_a_new_guard(ask):
    shared = [L.Callback()]
    for _ in range(2):
        trainer = L.Trainer(callbacks=shared, accelerator="cpu", max_epochs=1, **QUIET)
        trainer.fit(Task(), loader(batches("r")))
        assert list(map(actions, guards_of(trainer))) == [[(0, "repaired")]]


@pytest.mark.filterwarnings("error:.*Please add the following callbacks", "ignore:.*weights_only=False")
@pytest.mark.parametrize("saved_by_own", [False, True])
def test_a_checkpoint_passes_between_it_and_the_users_guard(saved_by_own, ask):
    fit(Task(), batches("r"), *[GradGuard()] * saved_by_own).save_checkpoint("saved.ckpt")
    trainer = L.Trainer(callbacks=[GradGuard()] * (not saved_by_own), accelerator="cpu", max_epochs=2, **QUIET)
    trainer.fit(Task(), loader(batches("r")), ckpt_path="saved.ckpt")
    (guard,) = guards_of(trainer)
    assert (actions(guard), guard.swaps[0].mended_steps) == ([(0, "repaired")], 2)


def test_optimizers_are_claimed_before_they_step_even_where_they_cannot_be_protected(ask):
    class Accumulates(L.pytorch.strategies.SingleDeviceStrategy):
        handles_gradient_accumulation = True

    class Looks(Task):
        def on_train_start(self):
            seen.append(self.trainer.optimizers[0] in request.claimed)

    seen = []
    fit(Looks(), batches("."))
    with pytest.warns(GuardWarning, match="NOT protecting"):
        fit(Looks(), batches("."), strategy=Accumulates())
    assert seen == [True, True]


SCRIPT = """
import json, os, sys
import pytorch_lightning as pl
import torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(2))

    def training_step(self, x):
        z = self.w * (x - self.global_rank)
        return torch.where(z != 0, 1 / z, 0).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

if "LOCAL_RANK" not in os.environ:
    asked = os.environ.pop("GRADGUARD_RUN")
    pl.Trainer()
    print(json.dumps([name for name in sys.modules if name.partition(".")[0] in ("gradguard", "lightning")]))
    print("Now on request", file=sys.stderr)
    os.environ["GRADGUARD_RUN"] = asked

trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, enable_progress_bar=False)
trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.tensor([[1.0, 2.0]] * 2)))
torch.save(model.w.detach(), f"weights {trainer.global_rank}")
"""


def test_unasked_it_is_silent_and_light_and_asked_it_reaches_every_rank_of_ddp(ask):
    Path("train.py").write_text(SCRIPT)
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "train.py"], env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    loaded = json.loads(done.stdout.splitlines()[0])
    assert "gradguard.callbacks.factory" in loaded
    assert not {"lightning", "gradguard.ops", "gradguard.policy", "gradguard.core"} & set(loaded)
    assert "gradguard" not in done.stderr.partition("Now on request")[0].lower()
    # Rank 0's slopes are (-1, -1/2) and rank 1's (0, -1).
    assert [torch.load(f"weights {rank}").tolist() for rank in range(2)] == [[1.5, 1.75]] * 2
    (log,) = Path().rglob("incidents.jsonl")
    assert json.loads(log.read_text())["rank"] == 1
