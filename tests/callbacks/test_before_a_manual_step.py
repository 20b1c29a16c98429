"""What `training_step` records before one optimizer's step, when a later optimizer's step is repaired."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from harness import NAN, fit
from torch import nn
from torchmetrics import MeanMetric

from gradguard import GradGuard


class Pix2Pix(L.LightningModule):
    def __init__(self, critic, has_closure, by_hand):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.critic, self.has_closure, self.by_hand = critic, has_closure, by_hand
        self.g, self.d = nn.Linear(3, 3), nn.Linear(3, 3)
        self.mean, self.losses, self.steps = MeanMetric(), [], 0
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("seen_by_a_hook", torch.zeros(()))

    def masked_error(self, predicted, y):
        keep = y.isfinite()
        return ((predicted - (y.nan_to_num() if self.by_hand else y)) ** 2 * keep).sum() / keep.sum()

    def critic_loss(self, scores, y):
        if self.critic == "overflows":
            z = scores + 200 * y.isnan()
            return (F.softplus(z) if self.by_hand else (1 + z.exp()).log()).mean()
        return self.masked_error(scores, y) if self.critic == "has the fault too" else scores.square().mean()

    def training_step(self, batch):
        x, y = batch
        for_g, for_d = self.optimizers()
        fake = self.g(x)
        error = self.masked_error(fake, y)

        def closure():
            self.log("error", error, on_epoch=True)
            self.mean(error.detach())
            self.losses.append(error.detach())
            if self.critic == "is sound":  # or the NaN in a buffer has the critic's step skipped
                self.total += error.detach()
            for_d.zero_grad()
            self.manual_backward(self.critic_loss(self.d(fake.detach()), y))

        for_d.step(closure) if self.has_closure else (closure(), for_d.step())
        for_g.zero_grad()
        self.manual_backward(error + self.d(fake).mean())
        for_g.step()

    def configure_optimizers(self):
        for_g, for_d = (torch.optim.SGD(each.parameters(), 0.1) for each in (self.g, self.d))
        for_d.register_step_pre_hook(self.count_a_step)
        for_d.register_step_post_hook(self.count_a_step)
        return for_g, for_d

    def count_a_step(self, *_):
        self.steps += 1
        self.seen_by_a_hook.data += 1


def trained(critic, has_closure, *guard):
    x, y = torch.randn(2, 5, 4, 3, generator=torch.Generator().manual_seed(0))
    y[1, 1, 0] = y[3, 2, 1] = NAN
    module = Pix2Pix(critic, has_closure, by_hand=not guard)
    trainer = fit(module, list(zip(x, y, strict=True)), *guard)
    logged = trainer.callback_metrics["error_epoch"]
    return module.state_dict(), logged, module.mean.compute(), module.losses, module.steps


@pytest.mark.filterwarnings("ignore:Encountered `nan` values")
@pytest.mark.parametrize("has_closure", [False, True])
@pytest.mark.parametrize("critic", ["is sound", "has the fault too"])
def test_it_is_that_of_the_fix_by_hand(critic, has_closure):
    found = trained(critic, has_closure, guard := GradGuard())
    assert {incident.action for incident in guard.incidents} == {"repaired"}
    torch.testing.assert_close(found, trained(critic, has_closure))


@pytest.mark.filterwarnings("ignore:Encountered `nan` values")
def test_a_bad_value_that_an_earlier_repair_has_kept_is_not_called_repaired():
    _, logged, *_ = trained("overflows", False, guard := GradGuard())
    assert "skipped" in [incident.action for incident in guard.incidents]
    assert logged.isfinite()


@pytest.mark.parametrize("is_automatic", [False, True])
def test_what_an_optimizers_hook_wrote_before_the_closure_is_in_the_replay(is_automatic):
    class WarmsUp(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = is_automatic
            self.w = nn.Parameter(torch.ones(2))
            self.register_buffer("weight", torch.zeros(()))

        def training_step(self, x):
            def loss():
                return (x * self.w).sqrt()[1] * self.weight

            if is_automatic:
                return loss()
            self.optimizers().zero_grad()
            self.optimizers().step(lambda: self.manual_backward(loss()))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            optimizer.register_step_pre_hook(lambda *_: (self.weight.add_(1), None)[1])
            return optimizer

    def run(first, *guard):
        fit(module := WarmsUp(), [torch.ones(2), torch.ones(2), torch.tensor([first, 1.0]), torch.ones(2)], *guard)
        return module.state_dict()

    torch.testing.assert_close(run(0.0, GradGuard()), run(1.0))
