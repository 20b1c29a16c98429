"""Rollback, spikes and damage that shows only afterwards, in real Trainers."""

import copy

import lightning as L
import pytest
import torch
from harness import INF, NAN, fit
from lightning.pytorch.callbacks import ModelCheckpoint
from tasks import Task, actions, batches, everything

from gradguard import GradGuard, GuardWarning, TrainingHalted

ROLLBACK = ["repair", "skip", "rollback"]


class Adam(Task):
    """A batch's `push` adds a finite gradient, and leaves the loss as it is."""

    def training_step(self, batch, batch_idx):
        output, bias = super().training_step(batch, batch_idx), self.net[3].bias.sum()
        return {**output, "loss": output["loss"] + (bias - bias.detach()) * batch.get("push", 0)}

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def pushed(count, at, by=2e23):
    made = batches("." * count)
    for index in at:
        made[index]["push"] = by
    return made


def learned(trainer):
    state = everything(trainer)
    return state["weights"], state["optimizer"], state["rate"], trainer.lr_scheduler_configs[0].scheduler.last_epoch


def assert_as_if_only(trainer, made, kept, cls=Adam):
    torch.testing.assert_close(learned(trainer), learned(fit(cls(), [made[index] for index in kept])), rtol=0, atol=0)


def rolling_back(every, **settings):
    return GradGuard(
        {"actions": ROLLBACK, "rollback": {"every_n_steps": every, **settings}, "skip": {"max_consecutive": 2}}
    )


def test_a_gradient_that_ruins_adam_is_rolled_back():
    guard, made = rolling_back(every=2), pushed(8, at=[3])
    assert_as_if_only(fit(Adam(), made, guard), made, [0, 1, 4, 5, 6, 7])
    assert (actions(guard), guard.incidents[0].symptoms) == ([(3, "rolled_back")], ("optimizer state",))
    assert guard.summary().split()[-5:] == ["7", "0", "0", "0", "1"]


def test_a_teacher_that_the_step_updates_goes_back_to_the_same_step():
    class Taught(Adam):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
            self.target = copy.deepcopy(self.net).requires_grad_(False)

        def loss(self, x, gain):
            self.teacher.data.lerp_(self.net[3].bias.detach(), 0.5)
            self.target = copy.deepcopy(self.net).requires_grad_(False)
            return super().loss(x, gain)

    guard, made = rolling_back(every=4), pushed(7, at=[6])
    assert_as_if_only(fit(Taught(), made, guard), made, [0, 1, 2, 3], Taught)


def test_the_default_policy_reports_it_once_and_changes_nothing():
    guard, made = GradGuard(), pushed(8, at=[3, 5])
    assert_as_if_only(fit(Adam(), made, guard), made, range(8))
    assert (actions(guard), guard.incidents[0].symptoms) == ([(3, "observed")], ("optimizer state",))


def test_strict_halts_on_it():
    with pytest.raises(TrainingHalted, match="step 3: an overflow gave non-finite optimizer state"):
        fit(Adam(), pushed(8, at=[3]), GradGuard("strict"))


class Sets(L.Callback):
    def __init__(self, value, *after):
        self.value, self.after = value, after

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if index in self.after:
            task.net[3].bias.data.fill_(self.value)


def test_a_spent_skip_budget_rolls_back_past_diverged_but_finite_weights():
    guard, made = rolling_back(every=2), batches("." * 8)
    assert_as_if_only(fit(Adam(), made, guard, Sets(-1e30, 3)), made, [0, 1, 6, 7])
    assert actions(guard) == [(4, "skipped"), (5, "skipped"), (5, "rolled_back")]


def test_a_failure_that_returns_goes_further_back_and_then_halts():
    guard, made, task = rolling_back(every=2, max_rollbacks=2), batches("." * 14), Adam()
    with pytest.raises(TrainingHalted, match="all 2 rollbacks are used up"):
        fit(task, made, guard, Sets(NAN, 4, 6, 8))
    assert actions(guard) == [(5, "rolled_back"), (7, "rolled_back"), (9, "halted")]
    assert [each.reason.split("before step ")[1][0] for each in guard.incidents] == ["4", "2", "2"]
    assert_as_if_only(task.trainer, made, [0, 1])


def test_damage_from_the_last_step_is_found_too():
    guard, made = rolling_back(every=2), batches("...")
    assert_as_if_only(fit(Adam(), made, guard, Sets(NAN, 2)), made, [0, 1])
    assert actions(guard) == [(3, "rolled_back")]


def test_rollback_without_skip_acts_at_once_even_on_the_first_step():
    guard, made = GradGuard({"actions": ["rollback"]}), batches("x.x.")
    assert_as_if_only(fit(Adam(), made, guard), made, [3])
    assert actions(guard) == [(0, "rolled_back"), (2, "rolled_back")]


def test_the_scaler_is_rolled_back():
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    fit(Adam(), pushed(4, at=[2, 3], by=INF), rolling_back(every=9), plugins=[plugin])
    assert scaler.get_scale() == 64


def test_bad_input_renews_the_budget_and_keeps_the_weights(capsys):
    guard, made, task = rolling_back(every=2, max_rollbacks=2, lr_factor=0.5), batches("...xx.xx.xx."), Adam()
    with pytest.raises(TrainingHalted, match="all 2 rollbacks are used up"):
        fit(task, made, guard)
    assert [each.step for each in guard.incidents if each.renewed_budget] == [4, 7]
    assert capsys.readouterr().err.count("renewed the skip budget") == 2
    assert_as_if_only(task.trainer, made, [0, 1, 2, 5, 8])


@pytest.mark.parametrize("last", [1, 3], ids=["midway", "on the last step"])
def test_non_finite_weights_halt_without_a_rollback(last):
    with pytest.raises(TrainingHalted, match="resume from a checkpoint") as halt:
        fit(Adam(), batches("...."), GradGuard(), Sets(NAN, last))
    assert (halt.value.incident.step, halt.value.incident.left_bad_weights) == (last + 1, True)


def test_infinite_weights_that_the_user_planted_are_no_damage():
    task, guard = Adam(), rolling_back(every=1)
    task.forbidden = torch.nn.Parameter(torch.tensor([0.0, -INF]))
    fit(task, batches("..."), guard)
    assert guard.incidents == ()


def test_a_spike_is_skipped():
    guard, made = GradGuard({"spike": {"sigmas": 8, "window": 16}}), pushed(14, at=[10, 12], by=1e3)
    assert_as_if_only(fit(Adam(), made, guard), made, [*range(10), 11, 13])
    assert actions(guard) == [(10, "skipped"), (12, "skipped")]
    assert "the gradient norm is" in guard.incidents[0].reason


@pytest.mark.parametrize("options", [{"save_last": True}, {"filename": "model", "enable_version_counter": False}, {}])
def test_a_checkpoint_of_non_finite_weights_replaces_no_good_one(tmp_path, options):
    saver = ModelCheckpoint(tmp_path / "saved", every_n_train_steps=1, **options)
    with pytest.warns(GuardWarning, match="holds non-finite weights"):
        fit(Task(), batches("..x.."), GradGuard("observe"), saver, enable_checkpointing=True)
    saved = {file.name: torch.load(file) for file in (tmp_path / "saved").iterdir()}
    good = {
        name: each["global_step"] for name, each in saved.items() if each["state_dict"]["net.0.weight"].isfinite().all()
    }
    assert set(good.values()) == {2}
    assert good.keys() >= saved.keys() & {"last.ckpt", "model.ckpt"}
