"""An input whose gradient the step asks for, as an attack does, gets that of the repaired pass alone."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from harness import NAN, fit

from gradguard import GradGuard


def masked(z, y, by_hand):
    return (z - (y.nan_to_num() if by_hand else y)).square()[y.isfinite()].mean()


def overflowing(z, y, by_hand):
    z = z + 120 * y.isnan()
    return (F.softplus(z) if by_hand else (1 + z.exp()).log()).mean()


class Attacked(L.LightningModule):
    def __init__(self, loss, leaf, by_hand):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.net, self.delta, self.slopes = torch.nn.Linear(3, 1), torch.zeros(4, 3), []
        self.loss, self.leaf, self.by_hand = loss, leaf, by_hand

    def training_step(self, batch):
        x, y = batch
        leaf = {"batch": x, "attribute": self.delta, "local": torch.zeros_like(x)}[self.leaf].requires_grad_()
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(self.net(x + leaf), y, self.by_hand))
        self.optimizers().step()
        self.slopes.append(leaf.grad.clone())
        self.delta = (self.delta + 0.1 * leaf.grad.sign()).detach()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("leaf", ["batch", "attribute", "local"])
@pytest.mark.parametrize("loss", [masked, overflowing])
def test_it_equals_that_of_the_fix_by_hand(loss, leaf):
    def slopes(*guard):
        task = Attacked(loss, leaf, by_hand=not guard)
        made = [(torch.randn(4, 3), torch.randn(4, 1)) for _ in range(6)]
        made[4][1][0] = NAN
        fit(task, made, *guard)
        return task.slopes

    torch.testing.assert_close(slopes(guard := GradGuard()), slopes())
    assert [each.action for each in guard.incidents] == ["repaired"]
