"""A hook may change a teacher between the batches of a step. A batch with a NaN loss cannot show that by itself."""

import lightning as L
import pytest
import torch
from harness import NAN, fit
from torch import nn

from gradguard import GradGuard


class Distils(L.LightningModule):
    def __init__(self, kind, by_hand):
        super().__init__()
        torch.manual_seed(0)
        self.student, self.by_hand, self.gradients = nn.Linear(4, 4, bias=False), by_hand, {}
        values = torch.zeros(4, 4)
        self.register_buffer("teacher", values) if kind == "buffer" else setattr(
            self, "teacher", nn.Parameter(values, False)
        )

    def training_step(self, batch):
        x, y = batch
        keep, predicted = y.isfinite(), self.student(x)
        error = (predicted - (y.nan_to_num() if self.by_hand else y)) ** 2
        return (error * keep).sum() / keep.sum() + (predicted - x @ self.teacher.T).square().mean()

    def on_train_batch_end(self, outputs, batch, index):
        if index in (10, 20):
            self.teacher.data.add_(1)

    def on_before_optimizer_step(self, optimizer):
        self.gradients[self.global_step] = self.student.weight.grad.clone()

    def configure_optimizers(self):
        return torch.optim.SGD(self.student.parameters(), 0.0)


@pytest.mark.parametrize("kind", ["weight", "buffer"])
@pytest.mark.parametrize("bad", [(10, 20), (11, 21)], ids=["before the edit", "after it"])
def test_each_step_is_skipped_or_that_of_the_fix_by_hand(kind, bad, device):
    def gradients(*guard):
        x, y = torch.randn(2, 22, 3, 4, generator=torch.Generator().manual_seed(0))
        y[bad, 0, 0] = NAN
        module = Distils(kind, by_hand=not guard)
        fit(module, list(zip(x, y, strict=True)), *guard, accumulate_grad_batches=2, device=device)
        return module.gradients

    found, expected = gradients(guard := GradGuard()), gradients()
    skipped = {incident.step for incident in guard.incidents if incident.action == "skipped"}
    if kind == "buffer" or bad == (10, 20):
        assert 10 not in skipped, "by the second time, a copy is kept"
    assert found.keys() == expected.keys() - skipped
    torch.testing.assert_close(found, {step: expected[step] for step in found})
