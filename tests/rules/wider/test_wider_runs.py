"""Wider in whole runs: across ranks, under Lightning's precisions, and in the example."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import fit
from lightning import LightningModule
from torch import nn

from gradguard import GradGuard


def test_an_overflow_on_one_rank(tmp_path):
    command = [sys.executable, Path(__file__).with_name("wider_ranks.py"), tmp_path / "store"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]


class Stream(LightningModule):
    """Its gain cancels, after it has overflowed. The whole `training_step` is then the scope."""

    def __init__(self, gain, is_manual):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.memory = nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True), nn.LSTM(8, 8)
        self.gain, self.automatic_optimization, self.hidden = gain, not is_manual, None

    def training_step(self, x, index):
        y, hidden = self.memory(self.layer(x), self.hidden)
        self.hidden = tuple(each.detach() for each in hidden)
        y = y * self.gain * self.gain
        loss = F.mse_loss(y / y.square().mean().sqrt(), x)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


@pytest.mark.parametrize(
    ("precision", "gain", "is_manual"), [("16-true", 2.0**10, False), ("bf16-true", 2.0**70, True)]
)
def test_torchs_own_layers_in_half_precision(precision, gain, is_manual):
    data, moves = list(torch.randn(4, 3, 5, 8)), []
    for model in (Stream(each, is_manual) for each in (gain, 1.0)):
        start, guard = nn.utils.parameters_to_vector(model.parameters()).detach(), GradGuard()
        trainer = fit(model, data, guard, precision=precision)
        moves.append(nn.utils.parameters_to_vector(model.parameters()).detach() - start)
        momenta = [each["momentum_buffer"] for each in trainer.optimizers[0].state.values()]
        assert {each.dtype.itemsize for each in (*model.parameters(), *model.hidden, *momenta)} == {2}
        assert [each.action for each in guard.incidents] == ["repaired"] * (model.gain > 1)
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[1].norm()


def test_the_example_trains_as_well_as_its_fix_by_hand(sweep):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/half_transformer.py"))
    steps = 150 if sweep else 12
    (skipping, _), (guarded, guard), (by_hand, _) = example["compare"](steps).values()
    assert guarded == pytest.approx(by_hand, rel=0.02, abs=0.005)
    assert guarded < 0.97 * skipping
    assert [(each.site.op, each.mended_steps > steps / 2) for each in guard.swaps] == [("Attention.forward", True)]
