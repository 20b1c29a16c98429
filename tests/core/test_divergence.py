"""Going back to before a divergence, and going on at a lower rate."""

import divergence
import lightning as L
import pytest
import torch
from harness import NAN, Weights, fit
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler

from gradguard import GradGuard, GuardedOptimizer, TrainingHalted


class Bowl(L.LightningModule):
    """The batch is the curvature. At a rate of 0.1, one over 20 diverges; a rate of 0.01 can take 200."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))

    def training_step(self, curvature):
        return curvature * self.w.square() / 2 + 1e-3

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


pytestmark = pytest.mark.filterwarnings("ignore:.*only observed")
STEEPENING = [0.01] * 20 + [60.0] * 70


def test_the_last_checkpoint_from_before_the_onset_is_named(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1)
    with pytest.raises(TrainingHalted, match=r"resume from step=18\.ckpt") as halt:
        fit(Bowl(), STEEPENING, GradGuard(), saver, enable_checkpointing=True)
    assert halt.value.incident.checkpoint == str(tmp_path / "step=18.ckpt")


def test_one_that_has_been_replaced_is_not(tmp_path):
    with pytest.raises(TrainingHalted, match="start again") as halt:
        fit(
            Bowl(), STEEPENING, GradGuard(), ModelCheckpoint(tmp_path, every_n_train_steps=6), enable_checkpointing=True
        )
    assert halt.value.incident.checkpoint is None


def test_a_rollback_goes_to_before_the_onset_however_long_the_growth_took():
    rollback = {"every_n_steps": 5, "keep": 2, "lr_factor": 0.1}
    guard, task = GradGuard({"actions": ["rollback"], "nonfinite_loss": "skip", "rollback": rollback}), Bowl()
    fit(task, STEEPENING, guard)
    (incident,) = guard.incidents
    assert (incident.action, incident.cause, incident.step > 40) == ("rolled_back", "divergence", True)
    assert task.w.item() == pytest.approx(0.999**15 * 0.4 ** (89 - incident.step), rel=1e-3, abs=0)


def by_hand(optimizer):
    class Schedule:
        steps = 0

        def step(self):
            self.steps += 1
            optimizer.param_groups[0]["lr"] = 1 / (1 + self.steps)

    return Schedule()


SCHEDULERS = {
    "none": lambda optimizer: None,
    "from the last rate": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.1),
    "afresh": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=20, cycle_momentum=False),
    "by hand": by_hand,
}
HALVING = {"actions": ["rollback"], "rollback": {"every_n_steps": 1, "lr_factor": 0.5}}


def moves(optimizer, model, scheduler, slopes):
    """How far each step that was taken moved a weight whose gradient is 1."""
    moved = []
    for slope in slopes:
        before = model.w.item()
        optimizer.zero_grad()
        optimizer.step(lambda slope=slope: (model.w.sum() * slope).backward())
        if not getattr(optimizer, "skipped", False):
            moved.append(before - model.w.item())
            scheduler and scheduler.step()
    return moved


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_the_rate_stays_lower_under_any_scheduler(make, rate):
    model = Weights([0.0])
    inner = torch.optim.SGD(model.parameters(), 1.0)
    planned = moves(inner, model, make(inner), [1] * 8)
    inner = torch.optim.SGD(model.parameters(), rate(1.0))
    moved = moves(GuardedOptimizer(inner, model, HALVING), model, make(inner), [NAN, 1, 1, 1, 1, 1, 1, 1, 1])
    assert moved == pytest.approx([each / 2 for each in planned], rel=1e-4)


def test_rollbacks_multiply_and_an_optimizers_state_carries_the_factor():
    model = Weights([0.0])
    first = GuardedOptimizer(torch.optim.SGD(model.parameters(), 1.0), model, HALVING)
    assert moves(first, model, None, [1, NAN, 1, 1, NAN, 1]) == [1, 0.5, 0.5, 0.25]
    resumed = GuardedOptimizer(torch.optim.SGD(model.parameters(), 1.0), model)
    resumed.load_state_dict(first.state_dict())
    assert moves(resumed, model, None, [1, 1]) == [0.25, 0.25]


def test_an_optimizer_that_reads_its_rate_before_the_closure():
    def trained(rate, slopes):
        model = Weights([3.0])
        optimizer = GuardedOptimizer(torch.optim.LBFGS(model.parameters(), rate, max_iter=3), model, HALVING)
        for slope in slopes:

            def closure(slope=slope):
                optimizer.zero_grad()
                (loss := model.w.pow(4).sum() * slope).backward()
                return loss

            optimizer.step(closure)
        return model.w.item(), optimizer.param_groups[0]["lr"]

    assert trained(0.5, [NAN, 1, 1]) == (trained(0.25, [1, 1])[0], 0.5)


def test_the_factor_outlives_a_resume_in_lightning():
    class Slope(Bowl):
        def training_step(self, slope):
            return self.w * slope

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1.0)
            return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.1**epoch)]

    fit(Slope(), [NAN, 1.0], GradGuard(HALVING)).save_checkpoint("saved.ckpt")
    saved = torch.load("saved.ckpt")
    del saved["optimizer_states"][0]["param_groups"][0]["gradguard_lr_factor"]  # as a sharded checkpoint would
    torch.save(saved, "saved.ckpt")
    task, trainer = Slope(), L.Trainer(callbacks=[GradGuard()], max_epochs=2, accelerator="cpu", logger=False)
    trainer.fit(task, torch.utils.data.DataLoader([1.0, 1.0], batch_size=None), ckpt_path="saved.ckpt")
    assert task.w.item() == pytest.approx(1 - 0.5 - 0.05 - 0.05)


def test_the_example_halts_by_default_and_finishes_unattended(sweep):
    steps, well_tuned = (1500, divergence.WELL_TUNED) if sweep else (400, 2.0)
    with pytest.raises(TrainingHalted, match="the run diverged"):
        divergence.train(divergence.TOO_HIGH, steps=steps)
    rescued, guard = divergence.train(divergence.TOO_HIGH, "unattended", steps)
    assert [each.cause for each in guard.incidents if each.action == "rolled_back"] == ["divergence"]
    assert rescued < (1.1 if sweep else 1.5) * divergence.train(well_tuned, steps=steps)[0]
