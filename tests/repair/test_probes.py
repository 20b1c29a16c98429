"""Whoever gets a gradient counts, and looking for a proof leaves no mark."""

from unittest.mock import Mock

import pytest
import torch
from harness import INF, Guarded, Weights, assert_repairs, assert_skips, flat_gradient, plain_gradient
from rules.later_steps import AfterARepair, in_both_loops
from torch import nn

import gradguard
from gradguard.rules.registered import registry

POINTS = torch.tensor([[3.0, 4.0], [0.0, 0.0], [1.0, 1.0]])


def length(x):
    return (x * x).sum(-1).sqrt()


def norm(x):
    return x.norm(dim=-1)


def two_stages(model, terms):
    hidden = POINTS + model.w - model.w.detach()
    cut = hidden.detach().requires_grad_()
    terms(cut * model.w).sum().backward()
    hidden.backward(cut.grad)
    return model.w.sum()


def test_a_slope_that_reaches_only_the_cut_of_a_two_stage_backward():
    model = Weights([1.0, 2.0])
    assert_skips(model, lambda: two_stages(model, lambda x: x.sqrt().square()))


def test_a_slope_that_reaches_no_cut():
    model = Weights([1.0, 2.0])
    assert_repairs(model, lambda: two_stages(model, length), lambda: two_stages(model, norm), "convention")


def test_a_gradient_that_is_fed_to_a_second_backward():
    model = Weights([1.0, 2.0])

    def loss():
        hidden = POINTS * model.w
        (gradient,) = torch.autograd.grad(hidden.sqrt().square().sum(), hidden)
        return (hidden * gradient).sum()

    assert_skips(model, loss)


@in_both_loops
@pytest.mark.parametrize("reader", ["input", "retain_grad", "hook"])
def test_a_gradient_that_only_the_user_reads(reader, has_closure):
    """No weight moves the zero row, but its own gradient is 1."""
    model = Weights([1.0, 2.0])

    def loss(is_read):
        hidden = POINTS.clone().requires_grad_(is_read and reader == "input") * model.w
        if is_read and reader == "retain_grad":
            hidden.retain_grad()
        if is_read and reader == "hook":
            hidden.register_hook(Mock(return_value=None))
        return hidden.sqrt().square().sum()

    assert AfterARepair(model, lambda: loss(False), has_closure).step(lambda: loss(True)) is None


def test_data_that_needs_a_gradient_costs_no_repair_if_the_slope_does_not_reach_it():
    model, x = Weights([1.0, 2.0]), POINTS.clone().requires_grad_()
    assert_repairs(model, lambda: length(x * model.w).sum(), lambda: norm(x * model.w).sum(), "convention")


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls = calls
        calls.forward()
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        ctx.calls.backward()
        return gradient, None


@in_both_loops
def test_the_users_code_runs_once_in_a_mended_step(has_closure):
    model, calls, kept = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), Mock(), Mock()
    calls.hook.return_value = calls.module.return_value = calls.weight.return_value = None
    model[1].register_full_backward_hook(calls.module)
    model[0].weight.register_hook(calls.weight)

    def loss(measure=length):
        hidden = kept.hidden = model[1](Counted.apply(model[0](POINTS), calls))
        distances = kept.distances = measure(hidden[:, None] - hidden)
        for each in (hidden, distances):
            each.retain_grad()
            each.register_hook(calls.hook)
        return Counted.apply(distances, calls).sin().sum()

    def marks(step):
        calls.reset_mock()
        return step(), kept.hidden.grad, kept.distances.grad, [name for name, *_ in calls.mock_calls]

    expected = marks(lambda: plain_gradient(model, lambda: loss(norm)))
    run = AfterARepair(model, loss, has_closure)
    got = marks(lambda: run.step(loss))
    torch.testing.assert_close(got[:3], expected[:3])
    assert got[3] == expected[3]


@in_both_loops
def test_planted_does_not_run_a_function_again(has_closure):
    model, calls, bias = Weights([1.0, 2.0]), Mock(), torch.tensor([0.0, 0.0, -INF])

    def loss():
        Counted.apply(model.w[0] + bias, calls)
        return ((POINTS[:, 0] * model.w[0] + bias) / model.w[1]).softmax(0)[0]

    AfterARepair(model, loss, has_closure)
    assert calls.forward.call_count == (4 if not has_closure else 2 + 3)


def test_a_recurrence_beside_the_slope_keeps_its_workspace():
    torch.manual_seed(0)
    model, x = nn.LSTM(2, 3), torch.randn(4, 2, 2)

    def loss(measure):
        out = model(x)[0].flatten(0, 1)
        return measure(out[:, None] - out).sum()

    assert_repairs(model, lambda: loss(length), lambda: loss(norm), "convention")


BANK = torch.zeros(())


def banked_sinc(x):
    BANK.add_(1)
    return x.sin() / x


def safe_banked_sinc(x):
    BANK.add_(1)
    return torch.sinc(x / torch.pi)


def test_the_trials_of_a_replacement_write_to_no_bank(monkeypatch):
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    gradguard.register(f"{__name__}.banked_sinc", safe_banked_sinc)
    model = Weights([0.0, 1.0])
    guarded = Guarded(model)
    assert guarded.step(lambda: banked_sinc(model.w).sum()).incident.culprits[0].rule == "registered"
    BANK.zero_()
    assert guarded.step(lambda: banked_sinc(model.w).sum()).forwards == 1
    assert BANK == 1 and flat_gradient(model).isfinite().all()
