"""A NaN or an infinity that stands for a finite value must not choose the branch that is trained."""

import pytest
import torch
from harness import NAN, Guarded, Weights, flat_gradient, plain_gradient

from gradguard import GuardedOptimizer

LABELS = torch.tensor([[NAN, 3.0], [1.0, 2.0]])
KNOWN = LABELS.isfinite().float()


def errors(w, fix):
    return (w - (LABELS.nan_to_num() if fix else LABELS)).square() * KNOWN


def winner_takes_all(w, fix):
    with torch.no_grad():
        best = torch.stack([errors(-w, fix).sum(), errors(w, fix).sum()]).argmin()
    return ((torch.stack([-w, w])[best] - (LABELS.nan_to_num() if fix else LABELS)).square() * KNOWN).sum()


def small_losses(w, fix):
    rows = errors(w, fix).sum(1)
    return rows[rows < 100].mean()


def attack(w, fix):
    x = torch.ones(2, requires_grad=True)
    (slope,) = torch.autograd.grad(errors(w * x, fix).sum(), x)
    return ((w * (1 + 0.3 * slope.sign()) - (LABELS.nan_to_num() if fix else LABELS)).square() * KNOWN).sum()


def weights_from_an_empty_mean(w, fix):
    mask = torch.tensor([[1.0, 0.0]] * 2)
    count = mask.sum(0).clamp(min=fix)
    with torch.no_grad():
        weight = 1 + ((w * mask).sum(0) / count < 0.5).float()
    return (((w * mask).sum(0) / count + w.square()) * weight).sum()


def capped_softplus(w, fix):
    z = w * torch.tensor([0.5, 100.0])
    return (torch.nn.functional.softplus(z) if fix else torch.log(1 + z.exp())).clamp(max=1000).mean()


LOSSES = [winner_takes_all, lambda w, fix: min(errors(-w, fix).sum(), errors(w, fix).sum()), small_losses, attack]
LOSSES += [weights_from_an_empty_mean, capped_softplus]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("has_closure", [True, False])
def test_each_step_is_skipped_or_is_the_fix_by_hand(loss, has_closure):
    model = Weights([1.5, 1.0])
    expected = plain_gradient(model, lambda: loss(model.w, True))
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model)

    def closure():
        optimizer.zero_grad()
        (value := loss(model.w, False)).backward()
        return value

    for _ in range(4):
        optimizer.step(closure) if has_closure else (closure(), optimizer.step())
        if not optimizer.skipped:
            torch.testing.assert_close(flat_gradient(model), expected)


def test_an_overflow_under_a_cap_is_repaired_in_a_wider_type():
    model = Weights([1.5, 1.0])
    assert Guarded(model).step(lambda: capped_softplus(model.w, False)).incident.culprits[0].rule == "wider"


def test_a_choice_that_only_feeds_a_metric_prevents_no_repair():
    model = Weights([1.5, 1.0])

    def loss():
        model.accuracy = (((model.w - LABELS).abs() * KNOWN) < 0.5).float().mean()
        return errors(model.w, False).sum()

    expected = plain_gradient(model, lambda: errors(model.w, True).sum())
    torch.testing.assert_close(Guarded(model).step(loss).gradient, expected)


def test_a_later_attack_whose_nan_a_sign_removes_is_left_alone():
    model = Weights([1.0, 1.0])
    guarded = Guarded(model)

    def norm(x):
        return x.square().sum(-1).sqrt()

    def loss():
        x = torch.zeros(2, requires_grad=True)
        (slope,) = torch.autograd.grad(norm(model.w * x) + x.sum(), x)
        return (model.w * (1 + slope.sign())).sum()

    assert guarded.step(lambda: norm(model.w * torch.zeros(2))).incident.action == "repaired"
    assert guarded.step(loss).gradient.equal(plain_gradient(model, loss))
