"""What the verifier must tell from rounding. The state in question is where no snapshot looks."""

import itertools
from functools import partial

import pytest
import torch
from harness import Guarded, ShuffledSums, Weights, reversed_by, unseen
from torch import nn

from gradguard import GuardedOptimizer

X = torch.tensor([0.0, 4.0])


def spoils_everything(w):
    return (X * w.sum()).sqrt()[1]


@pytest.mark.parametrize("size", [1, 3, 5000, 300_000])
@pytest.mark.parametrize("neighbour", [0, 1e6])
def test_a_schedule_that_reaches_one_element(size, neighbour):
    model, passes = Weights(torch.ones(size + 1)), unseen(itertools.count(1).__next__)

    def loss():
        w = torch.cat([reversed_by(passes(), model.w[:1]), model.w[1:]])
        return spoils_everything(w) + neighbour * w[-1]

    incident = Guarded(model).step(loss).incident
    assert (incident.action, "other_gradient" in incident.reason_codes) == ("skipped", True)


def test_a_switch_that_only_the_first_pass_saw_is_caught_by_its_finite_elements():
    model, first = Weights([1.0, 1.0]), unseen(partial(next, iter([2.0]), 1.0))
    incident = Guarded(model).step(lambda: (X * reversed_by(first(), model.w)).sqrt()[1]).incident
    assert (incident.action, "other_gradient" in incident.reason_codes) == ("skipped", True)


def test_two_nan_losses_are_no_evidence_that_a_fault_has_vanished():
    model, first = Weights([1.0]), unseen(partial(next, iter([torch.nan]), 1.0))
    incident = Guarded(model).step(lambda: model.w.sum() * first()).incident
    assert (incident.action, "no_loss_to_match" in incident.reason_codes) == ("skipped", True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_tolerance_is_that_of_the_narrowest_type(dtype):
    """The first bias has a gradient that is nothing but rounding."""
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)).double()
    x, keep = torch.randn(32, 8).double(), torch.arange(32) != 3

    def step(between):
        def loss():
            y = between(model(x).to(dtype)).double().sigmoid()[:, 0] * keep
            return y.log()[keep].mean()

        return Guarded(model).step(loss).incident

    passes, drift = unseen(itertools.count().__next__), 40 * torch.finfo(dtype).eps
    assert step(ShuffledSums.apply).action == "repaired"
    assert step(lambda y: reversed_by(1 + drift * passes(), y)).action == "skipped"


@pytest.mark.parametrize("rate_for", [lambda norm: 0.1 / max(1, norm), lambda norm: 0.1 / (norm + 1e-8)])
def test_a_rate_that_follows_the_gradients_norm_is_not_taken_from_the_failed_pass(rate_for):
    model = Weights([1.0, 1.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model)

    def closure():
        optimizer.zero_grad()
        (loss := 9 * (X * model.w).sqrt()[1]).backward()
        optimizer.param_groups[0]["lr"] = rate_for(model.w.grad.norm().item())
        return loss

    optimizer.step(closure)
    assert (optimizer.incidents[0].reason_codes, model.w.tolist()) == (("other_rates",), [1, 1])
