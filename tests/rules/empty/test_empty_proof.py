"""The rule Empty's proof: what cannot be followed, a line's several callers, and state that keeps the mean."""

import math
import warnings
from collections import deque

import pytest
import torch
from harness import Guarded, plain_gradient
from masked_means import APPROXIMATE, Case
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradguard.repair.rule import Rules
from gradguard.rules import RULES


def zero(c):
    return 0 * c.y.sum()


def factor(mean: torch.Tensor, on: bool) -> torch.Tensor:
    return torch.where((mean < 1) & on, 3.0, 1.0)


class Factor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mean, on):
        return factor(mean, on)


class FactorInBackward(torch.autograd.Function):
    """Leaves the loss as it is, so only the gradients can tell."""

    @staticmethod
    def forward(ctx, x, mean, on):
        ctx.factor = factor(mean, on)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, None


def scripted(mean, on):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unit = torch.jit.CompilationUnit(
            "def factor(mean: Tensor, limit: float):\n    return torch.where(mean < limit, 3.0, 1.0)\n"
        )
    return unit.factor(mean, 1.0 if on else -1.0)


HIDDEN = {
    "float": lambda rest, m, on: rest * (3 if float(m) < 1 and on else 1),
    "math": lambda rest, m, on: rest * (3 if math.exp(m.item()) < 2 and on else 1),
    "numpy": lambda rest, m, on: rest * (3 if m.numpy() < 1 and on else 1),
    "a test for NaN in Python": lambda rest, m, on: rest * (3 if str(float(m)) != "nan" and on else 1),
    "TorchScript": lambda rest, m, on: rest * scripted(m, on),
    "torch.func": lambda rest, m, on: rest * torch.vmap(lambda each: factor(each, on))(m[None])[0],
    "a function": lambda rest, m, on: rest * Factor.apply(m, on),
    "a function's backward": FactorInBackward.apply,
}


@pytest.mark.parametrize("way", HIDDEN.values(), ids=HIDDEN)
def test_a_comparison_that_cannot_be_followed_is_found_on_any_step(way):
    c = Case()

    def loss(mean, on):
        return mean + way(c.rest(), mean.detach(), on)

    guarded = Guarded(c.model)
    for _ in range(2):  # the second time, the site is known
        assert "empty_mean_steers_step" in guarded.step(lambda: loss(c.mean(), True)).incident.reason_codes
        assert guarded.optimizer.skipped
        assert_close(guarded.step(lambda: loss(c.mean(), False)).gradient, plain_gradient(c.model, c.rest))

    outcome = Guarded(c.model, APPROXIMATE).step(lambda: loss(c.mean(), True))
    assert outcome.incident.fidelity == "approximate"
    assert_close(outcome.gradient, plain_gradient(c.model, lambda: loss(zero(c), True)))


def test_another_fault_in_the_gradient_does_not_hide_the_comparison():
    c = Case()

    def loss(on):
        mean = c.mean()
        discarded = torch.where(c.some > 0, (c.y.abs() * c.some).log(), 0).sum()
        return mean + discarded + FactorInBackward.apply(c.rest(), mean.detach(), on)

    assert "empty_mean_steers_step" in Guarded(c.model).step(lambda: loss(True)).incident.reason_codes
    expected = plain_gradient(c.model, lambda: c.y.abs()[c.some > 0].log().sum() + c.rest())
    assert_close(Guarded(c.model).step(lambda: loss(False)).gradient, expected)


def test_a_later_step_is_counted_on_the_swap_and_a_new_site_is_reported():
    c = Case()
    guarded = Guarded(c.model)
    for _ in range(3):
        guarded.step(lambda: c.rest() + c.mean())
    assert (len(guarded.optimizer.incidents), guarded.optimizer.swaps[0].mended_steps) == (1, 3)
    assert guarded.step(c.rest).forwards == 1
    outcome = guarded.step(lambda: c.rows().sum() + c.mean())
    assert {each.emptiness for each in outcome.incident.culprits} >= {"the mask is empty in places"}
    assert_close(outcome.gradient, plain_gradient(c.model, lambda: c.rows(1).sum()))


def test_checkpoints_keep_the_names_that_they_have_always_stored():
    assert [use.name for use in Rules(RULES).named("empty").uses if use.lasts] == ["empty", "empty_anyway"]


KEPT_ROWS = [0, 2, 3]
HANDLERS = {
    "nanmean": (lambda v: v.nanmean(), lambda v: v[KEPT_ROWS].mean()),
    "nan_to_num": (lambda v: v.nan_to_num(1.0).prod(), lambda v: v[KEPT_ROWS].prod()),
    "isnan": (lambda v: v[~v.isnan()].mean(), lambda v: v[KEPT_ROWS].mean()),
    "unequal to itself": (lambda v: v[v == v].mean(), lambda v: v[KEPT_ROWS].mean()),
    "math.isnan": (lambda v: min(x for x in v if not math.isnan(x.item())), lambda v: v[KEPT_ROWS].min()),
}


@pytest.mark.parametrize(("handler", "by_hand"), HANDLERS.values(), ids=HANDLERS)
@pytest.mark.parametrize("use", [torch.sum, lambda v: (v - 1).square().sum()], ids=["summed", "squared"])
def test_a_caller_that_handles_its_nan_keeps_it(handler, by_hand, use):
    c = Case()
    c.model.w.data.abs_()
    guarded = Guarded(c.model, APPROXIMATE)
    expected = plain_gradient(c.model, lambda: use(c.rows(1)) + by_hand(c.rows(1)))
    for _ in range(2):
        assert_close(guarded.step(lambda: use(c.rows()) + handler(c.rows())).gradient, expected)
    alone = guarded.step(lambda: handler(c.rows()))
    assert_close(alone.gradient, plain_gradient(c.model, lambda: by_hand(c.rows(1))))


@pytest.mark.parametrize("handler", [each for name, (each, _) in HANDLERS.items() if "math" not in name])
def test_one_result_that_is_both_handled_and_not_is_skipped_under_any_policy(handler):
    c = Case()
    incident = Guarded(c.model, APPROXIMATE).step(lambda: (rows := c.rows()).sum() + handler(rows)).incident
    assert incident.action == "skipped"
    assert "empty_mean_handled_by_loss" in incident.reason_codes


def test_a_call_that_is_handled_in_another_batch_of_the_step_gets_no_zero():
    c = Case()

    def loss():
        for reduce in (torch.sum, torch.nanmean):
            (value := reduce(c.rows())).backward()
        return value.detach().requires_grad_()

    guarded = Guarded(c.model, APPROXIMATE)
    expected = plain_gradient(c.model, lambda: c.rows(1).sum() * 4 / 3)
    assert_close(guarded.step(loss).gradient, expected)


def test_a_checkpoint_does_not_repeat_one_callers_zero_for_another():
    c = Case()

    def loss():
        assumed = checkpoint(lambda w: c.rows().exp().sum(), c.w, use_reentrant=False)
        return assumed + checkpoint(lambda w: c.rows().exp().nanmean(), c.w, use_reentrant=False)

    incident = Guarded(c.model, APPROXIMATE).step(loss).incident
    assert incident.action == "skipped"
    assert "empty_mean_ambiguous_in_checkpoint" in incident.reason_codes


def average_of_numbers(model, mean):
    scale = model.state
    model.state = 0.5 * model.state + 0.5 * float(mean)
    return scale


def average_of_tensors(model, mean):
    scale = model.state.clone()
    model.state.lerp_(mean, 0.5)
    return scale


def history(model, mean):
    scale = model.state[-1]
    model.state.append(mean.item())
    return scale


STATE = {
    "a number": (lambda: 2.0, average_of_numbers, 1.0),
    "a tensor": (lambda: torch.tensor(2.0), average_of_tensors, torch.tensor(1.0)),
    "a deque": (lambda: deque([2.0], maxlen=5), history, deque([2.0, 0.0])),
}


@pytest.mark.parametrize(("start", "update", "after"), STATE.values(), ids=STATE)
def test_an_attribute_takes_the_zero_unless_steps_depend_on_it(start, update, after):
    c = Case()

    def loss(is_read):
        mean = c.mean()
        scale = update(c.model, mean.detach())
        return mean + c.rest() * (scale if is_read else 1)

    c.model.state = start()
    incident = Guarded(c.model).step(lambda: loss(is_read=True)).incident
    assert (incident.action, c.model.state) == ("skipped", start())
    assert "empty_mean_in_attribute" in incident.reason_codes
    assert "written to `state`" in incident.reason

    assert_close(Guarded(c.model).step(lambda: loss(is_read=False)).gradient, plain_gradient(c.model, c.rest))
    assert c.model.state == after
