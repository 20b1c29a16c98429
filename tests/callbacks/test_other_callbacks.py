"""Lightning's own callbacks and loggers beside the guard."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import NAN, fit
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from tasks import Task, actions, batches

from gradguard import GradGuard, GuardWarning
from gradguard.outputs.log_folder import log_folder

WeightAveraging = getattr(L.pytorch.callbacks, "WeightAveraging", None)


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        output = super().training_step(batch, batch_idx)
        self.manual_backward(output["loss"])
        self.optimizers().step()
        return output


@pytest.mark.skipif(WeightAveraging is None, reason="this Lightning has no WeightAveraging")
@pytest.mark.parametrize(
    ("make", "size", "kinds", "kept"),
    [(Task, 1, "x.x..", [1, 3, 4]), (Task, 2, "..x...", [0, 1, 4, 5]), (Manual, 1, ".x.", [0, 2])],
)
def test_an_average_of_the_weights_leaves_out_skipped_steps(make, size, kinds, kept):
    made, guarded, by_hand = batches(kinds), make(), make()
    fit(guarded, made, WeightAveraging(use_buffers=False), GradGuard(), accumulate_grad_batches=size)
    fit(by_hand, [made[each] for each in kept], WeightAveraging(use_buffers=False), accumulate_grad_batches=size)
    torch.testing.assert_close(guarded.state_dict(), by_hand.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
@pytest.mark.parametrize("kinds", ["....", ".xr.", "x..x."])
def test_a_bad_batch_costs_the_batch_norm_epoch_of_swa_only_that_batch(kinds):
    guard, made = GradGuard(), batches(kinds)
    rest = [batch for batch, kind in zip(made, kinds, strict=True) if kind != "x"]
    guarded = fit(Task(), made, StochasticWeightAveraging(0.01, 1), guard, max_epochs=2)
    by_hand = fit(Task(by_hand=True), rest, StochasticWeightAveraging(0.01, 1), max_epochs=2)
    results = [(each.lightning_module.state_dict(), dict(each.callback_metrics)) for each in (guarded, by_hand)]
    torch.testing.assert_close(*results, **({} if "r" in kinds else {"rtol": 0, "atol": 0}))
    assert guarded.lightning_module.net[1].num_batches_tracked == len(rest)
    assert guarded.global_step == 2 * len(kinds) + 1
    assert [action for _, action in actions(guard)].count("skipped") == 3 * kinds.count("x")


@pytest.mark.filterwarnings("ignore:.*exists and is not empty")
@pytest.mark.parametrize("filename", [None, "model"])
def test_the_link_to_the_last_checkpoint_stays_with_finite_weights(filename, tmp_path):
    class Spoils(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                self.net[0].bias.data.fill_(NAN)

    saver = ModelCheckpoint(tmp_path, filename, save_last="link", every_n_train_steps=1)
    with pytest.warns(GuardWarning, match="non-finite weights"):
        fit(Spoils(), batches("...."), saver, GradGuard("observe"), enable_checkpointing=True)
    last = torch.load(tmp_path / "last.ckpt", weights_only=False)
    assert last["global_step"] == 3 and all(each.isfinite().all() for each in last["state_dict"].values())


def test_each_run_with_a_remote_directory_has_a_log_of_its_own():
    for version, kinds in enumerate([".r", "x"]):
        fit(Task(), batches(kinds), GradGuard(), default_root_dir=f"memory://bucket/run{version}")
    logs = sorted(Path("gradguard_logs/memory/bucket").glob("*/incidents.jsonl"))
    assert [json.loads(each.read_text())["action"] for each in logs] == ["repaired", "skipped"]


@pytest.mark.parametrize(
    ("url", "folder"),
    [
        ("s3://bucket/logs/version_1", "gradguard_logs/s3/bucket/logs/version_1"),
        ("simplecache::gs://bucket/../../run", "gradguard_logs/gs/bucket/run"),
        ("ftp://me:secret@host/run?token=secret/version_0", "gradguard_logs/ftp/host/run/version_0"),
        ("file:///data/run", "/data/run/gradguard_logs"),
    ],
)
def test_the_folder_for_a_url(url, folder):
    assert log_folder(url) == Path(folder).absolute()


class Averages(L.Callback):
    def on_fit_start(self, trainer, module):
        self.buffers, self.loss, self.batches = [each.double() for each in module.buffers()], 1.0, 0

    def on_train_batch_end(self, trainer, module, outputs, *_):
        for average, buffer in zip(self.buffers, module.buffers(), strict=True):
            average.lerp_(buffer.double(), 0.1)
        self.loss = 0.9 * self.loss + 0.1 * outputs["loss"].item()
        self.batches += 1


@pytest.mark.parametrize(
    ("make", "size", "kinds"), [(Task, 1, ".x.."), (Task, 3, "...x....."), (Task, 2, "...x.."), (Manual, 1, ".x..")]
)
def test_a_skipped_batch_leaves_no_nan_in_a_callbacks_averages(make, size, kinds):
    fit(make(), batches(kinds), averages := Averages(), guard := GradGuard(), accumulate_grad_batches=size)
    assert [each.action for each in guard.incidents] == ["skipped"]
    assert averages.buffers and all(each.isfinite().all() for each in averages.buffers)
    assert (0 < abs(averages.loss) < 100, averages.batches) == (True, len(kinds))


class StartsAtNone(L.Callback):
    def __init__(self):
        self.average, self.losses = None, []

    def on_train_batch_start(self, trainer, module, batch, index):
        assert (self.average is None) == (index == 0)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(loss := outputs["loss"].item())
        self.average = loss if self.average is None else (self.average + loss) / 2


def test_an_average_whose_first_batch_is_skipped_starts_with_the_second():
    fit(Task(), batches("x.."), callback := StartsAtNone(), GradGuard())
    assert callback.average == sum(callback.losses[1:]) / 2


def test_a_policy_that_only_observes_hides_nothing_from_a_callback():
    def kept(*guard):
        torch.manual_seed(0)
        fit(Task(), batches("..x."), averages := Averages(), *guard, accumulate_grad_batches=2)
        return averages.loss, averages.buffers

    torch.testing.assert_close(kept(GradGuard("observe")), kept(), equal_nan=True)
