"""Manual optimization, against the same loops with the faults fixed by hand."""

from contextlib import ExitStack

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from harness import fit
from tasks import Task, actions, batches, everything
from torch import nn

from gradguard import GradGuard


class Gan(L.LightningModule):
    def __init__(self, by_hand=False, order="dg", fault_in="g", style="plain"):
        super().__init__()
        torch.manual_seed(1)
        self.automatic_optimization = False
        self.by_hand, self.order, self.fault_in, self.style = by_hand, order, fault_in, style
        self.generator = nn.Sequential(nn.Linear(2, 3), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))

    def penalty(self, score, gain):
        weighted = score.sigmoid() * gain
        return weighted[gain > 0].log().sum() if self.by_hand else weighted.log()[gain > 0].sum()

    def loss_of(self, side, fake, batch):
        score = self.critic(fake.detach() if side == "d" else fake)
        loss = F.softplus(score).mean() + F.softplus(-self.critic(batch["x"])).mean() if side == "d" else -score.mean()
        return loss - self.penalty(score, batch["gain"]) if side in self.fault_in else loss

    def training_step(self, batch, batch_idx):
        optimizers = dict(zip("dg", self.optimizers(use_pl_optimizer=self.style != "raw"), strict=True))
        fake = self.generator(torch.randn(len(batch["x"]), 2))
        for side in self.order:
            optimizer, losses = optimizers[side], []
            if self.by_hand and side == "d" and batch["x"].isnan().any():
                continue

            def closure(side=side, optimizer=optimizer, losses=losses):
                optimizer.zero_grad()
                losses.append(self.loss_of(side, fake, batch))
                self.manual_backward(losses[-1])
                return losses[-1]

            with ExitStack() as stack:
                if self.style == "toggled":
                    self.toggle_optimizer(optimizer)
                    stack.callback(self.untoggle_optimizer, optimizer)
                if self.style == "closure":
                    optimizer.step(closure=closure)
                else:
                    closure()
                    optimizer.step()
            self.lr_schedulers()["dg".index(side)].step()
            self.log(f"loss_{side}", losses[-1], on_epoch=True, batch_size=1)

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(net.parameters(), 0.1, momentum=0.5) for net in (self.critic, self.generator)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]


def comparable(trainer):
    weights, optimizers = trainer.lightning_module.state_dict(), [each.state_dict() for each in trainer.optimizers]
    return weights, [(each["state"], each["param_groups"][0]["lr"]) for each in optimizers]


@pytest.mark.parametrize("style", ["plain", "toggled", "closure", "raw"])
@pytest.mark.parametrize(("order", "fault_in"), [("dg", "d"), ("dg", "g"), ("gd", "d"), ("dg", "dg"), ("ddg", "g")])
def test_each_optimizer_is_repaired(style, order, fault_in):
    guard, options = GradGuard(), {"order": order, "fault_in": fault_in, "style": style}
    guarded = fit(Gan(**options), batches(".r.r"), guard)
    by_hand = fit(Gan(by_hand=True, **options), batches(".r.r"))
    torch.testing.assert_close(comparable(guarded), comparable(by_hand))
    torch.testing.assert_close(guarded.callback_metrics, by_hand.callback_metrics)
    assert [action for _, action in actions(guard)] == ["repaired"]
    assert (guarded.global_step, guard.swaps[0].mended_steps) == (by_hand.global_step, 2 * len(fault_in))


@pytest.mark.parametrize("style", ["plain", "toggled", "closure", "raw"])
def test_only_the_bad_optimizer_is_skipped(style):
    def gan(**options):
        made = Gan(style=style, **options)
        made.critic[2].p = 0
        return made

    guard, made = GradGuard(), batches(".x.")
    made[1]["gain"][1] = 0
    guarded = fit(gan(), made, guard)
    torch.testing.assert_close(comparable(guarded), comparable(fit(gan(by_hand=True), made)))
    assert [action for _, action in actions(guard)] == ["skipped", "repaired"]
    assert guard.incidents[0].culprits[0].input == "['x']"
    assert [each.op for each in guard.incidents[1].culprits] == ["log"]
    assert all(value.isfinite() for value in guarded.callback_metrics.values())


class ByHand(Task):
    """One loss, with accumulation and clipping written out, and the parameters split between optimizers."""

    def __init__(self, every=1, parts=1, clears="after", **options):
        super().__init__(**options)
        self.automatic_optimization, self.every, self.parts, self.clears = False, every, parts, clears

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        optimizers = self.optimizers() if self.parts > 1 else [self.optimizers()]
        for optimizer in optimizers if self.clears == "before" and batch_idx % self.every == 0 else ():
            optimizer.zero_grad()
        self.manual_backward(output["loss"])
        for optimizer in optimizers if (batch_idx + 1) % self.every == 0 else ():
            self.clip_gradients(optimizer, gradient_clip_val=1.0)
            optimizer.step()
            if self.clears != "before":
                optimizer.zero_grad(set_to_none=self.clears == "after")
        return output

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return [torch.optim.SGD(parameters[part :: self.parts], 0.05, momentum=0.9) for part in range(self.parts)]


@pytest.mark.parametrize("clears", ["before", "after", "after, to zero"])
@pytest.mark.parametrize("mask_product", [False, True])
@pytest.mark.parametrize(("every", "parts"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_accumulation_and_shared_losses(every, parts, clears, mask_product):
    options, made, guard = {"every": every, "parts": parts, "clears": clears}, batches("....r.x..r"), GradGuard()
    guarded = fit(ByHand(mask_product=mask_product, **options), made, guard)
    by_hand = fit(ByHand(by_hand=True, **options), made[:6] + made[6 + every :])
    torch.testing.assert_close(everything(guarded), everything(by_hand))
    assert [action for _, action in actions(guard)] == ["repaired"] + ["skipped"] * parts


def test_a_forward_pass_that_raises():
    class Raises(ByHand):
        def loss(self, x, gain):
            return super().loss(x, gain) + F.binary_cross_entropy(self.net[0](x).sigmoid()[:, :1], gain)

    guard, made = GradGuard(), batches(".x.")
    guarded = fit(Raises(), made, guard)
    torch.testing.assert_close(everything(guarded), everything(fit(Raises(), made[::2])))
    assert (actions(guard), guarded.global_step) == ([(1, "skipped")], 3)


def test_what_a_hook_did_in_an_earlier_optimizers_step_is_done_once():
    class Noisy(Gan):
        size = 0.1

        def on_before_optimizer_step(self, optimizer):
            self.size = self.size * 0.9
            for weight in optimizer.param_groups[0]["params"]:
                weight.grad += self.size * torch.randn_like(weight)

    guarded = fit(Noisy(), batches(".r.r"), guard := GradGuard())
    assert [action for _, action in actions(guard)] == ["repaired"]
    torch.testing.assert_close(comparable(guarded), comparable(fit(Noisy(by_hand=True), batches(".r.r"))))
