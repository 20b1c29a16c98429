"""A reentrant checkpoint gives other gradients than the other kind, and a step keeps its own."""

import random

import pytest
import torch
from harness import NAN, plain_gradient, stepper
from torch import nn
from torch.amp import GradScaler
from torch.utils.checkpoint import checkpoint

from gradguard import GuardedOptimizer

X = torch.linspace(-1, 1, 12).view(4, 3)


class Routed(nn.Module):
    """All its weights are inside the block, as an adapter's are. `balance` leaves it with no gradient."""

    def __init__(self, leaks):
        super().__init__()
        torch.manual_seed(0)
        self.expert, self.router, self.leaks = nn.Linear(3, 3), nn.Linear(3, 3), leaks

    def block(self, x):
        shares = self.router(x).softmax(-1)
        self.balance = shares.mean(0).square().sum()
        return x + self.expert(x).tanh() * shares

    def loss(self, labels, fix=False):
        x = X.clone().requires_grad_()
        for _ in range(2):
            x = x + checkpoint(self.block, x, use_reentrant=True)
        errors = x.sum(1) - (labels.nan_to_num() if fix else labels)
        return errors.square()[labels.isfinite()].mean() + (self.balance if self.leaks else 0)


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("leaks", [True, False])
def test_a_fault_outside_it_is_repaired_and_healthy_steps_stay_as_they_are(leaks, has_closure):
    model, good, bad = Routed(leaks), torch.arange(4.0), torch.tensor([0, NAN, 2, 3])
    expected = {id(each): plain_gradient(model, lambda each=each: model.loss(each, True)) for each in (good, bad)}
    step, skips = stepper(model, has_closure), 0
    for labels in [good, bad] * 5:
        if (gradient := step(lambda labels=labels: model.loss(labels))) is None:
            skips += 1
        else:
            tolerances = {"rtol": 0, "atol": 0} if labels is good else {}
            torch.testing.assert_close(gradient, expected[id(labels)], **tolerances)
    assert skips == (0 if has_closure else 2)


def test_a_block_that_draws_from_pythons_stream_keeps_the_gradient_of_its_second_draw():
    layer, labels = nn.Linear(3, 1), torch.tensor([0, NAN, 2, 3])

    def loss(labels):
        random.seed(0)
        y = checkpoint(lambda x: layer(x) * random.random(), X.clone().requires_grad_(), use_reentrant=True)
        return (y[:, 0] - labels).square()[[0, 2, 3]].sum()

    expected = plain_gradient(layer, lambda: loss(labels.nan_to_num()))
    torch.testing.assert_close(stepper(layer, has_closure=True)(lambda: loss(labels)), expected)


def hidden_fault(layer):
    return checkpoint(
        lambda x: (layer(x) * torch.tensor([0.0, 1, 1])).square().sqrt()[:, 1:],
        X.clone().requires_grad_(),
        use_reentrant=True,
    ).sum()


def test_a_plain_loop_skips_a_fault_inside_it_and_says_how_to_show_it():
    layer = nn.Linear(3, 3)
    optimizer = GuardedOptimizer(torch.optim.SGD(layer.parameters(), 0.0), layer)
    for _ in range(3):
        optimizer.zero_grad()
        hidden_fault(layer).backward()
        optimizer.step()
    assert [each.action for each in optimizer.incidents] == ["skipped"] * 3
    assert "reentrant_checkpoint" in optimizer.incidents[-1].reason_codes


def test_a_fault_inside_it_is_not_taken_for_an_overflow_of_the_loss_scale():
    layer, scaler = nn.Linear(3, 3), GradScaler("cpu", init_scale=8)
    optimizer = GuardedOptimizer(torch.optim.SGD(layer.parameters(), 0.0), layer, scaler=scaler)

    def closure():
        optimizer.zero_grad()
        scaler.scale(loss := hidden_fault(layer)).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    assert (scaler.get_scale(), [each.mended_steps for each in optimizer.swaps]) == (8, [3])
