import math

import pytest
import torch
from harness import INF, NAN, Guarded, Weights, assert_repairs, assert_skips, plain_gradient
from rules.later_steps import AfterARepair, in_both_loops

SCORES = torch.tensor([[0.5, 1.0, -1.0], [2.0, 0.3, 0.1]])
HIDDEN = torch.tensor([[False, False, True], [False, True, False]])


def assigned(scores):
    scores[HIDDEN] = -INF
    return scores


def through_a_view(scores):
    scores[0, 2:].fill_(-INF)
    scores[1, 1:2].sub_(INF)
    return scores


SPELLINGS = {
    "masked_fill": lambda s: s.masked_fill(HIDDEN, float("-inf")),
    "where": lambda s: torch.where(HIDDEN, -math.inf, s),
    "a bias": lambda s: s + torch.zeros(2, 3).masked_fill(HIDDEN, -INF),
    "the log of a mask": lambda s: s + (~HIDDEN).float().log(),
    "assignment": assigned,
    "views": through_a_view,
    "moved about": lambda s: torch.stack((2 * s.masked_fill(HIDDEN, -INF)).unbind(1)).T.double().float() / 2,
}


def cross_entropy(logits):
    return -logits.log_softmax(1)[:, 0].mean()


@pytest.mark.parametrize("hide", SPELLINGS.values(), ids=SPELLINGS)
def test_a_learned_temperature_divides_masked_logits(hide):
    model = Weights([1.5, 0.7])
    incident = assert_repairs(
        model,
        lambda: cross_entropy(hide(SCORES * model.w[0]) / model.w[1]),
        lambda: cross_entropy((SCORES * model.w[0] / model.w[1]).masked_fill(HIDDEN, -INF)),
    )
    assert [(culprit.op, culprit.rule) for culprit in incident.culprits if culprit.op] == [("div", "planted")]


def test_a_buffer_of_infinities_is_no_incident_and_can_be_planted():
    model = Weights([1.5])
    model.register_buffer("bias", torch.zeros(2, 3).masked_fill(HIDDEN, -INF))
    assert Guarded(model).step(lambda: cross_entropy(SCORES * model.w + model.bias)).incident is None
    assert_repairs(
        model,
        lambda: cross_entropy((SCORES + model.bias) * model.w),
        lambda: cross_entropy(SCORES * model.w + model.bias),
    )


def test_an_infinite_feature_that_saturates():
    model, x = Weights([0.5]), torch.tensor([1.0, INF])
    assert_repairs(model, lambda: (x * model.w).tanh().sum(), lambda: model.w.tanh().sum() + 1)


@pytest.mark.parametrize("loss", [lambda w: w.log().exp().sum(), lambda w: (1 / (1 / w)).sum()])
def test_a_pole_is_not_planted(loss):
    model = Weights([0.0, 2.0])
    assert_skips(model, lambda: loss(model.w))


def test_a_pole_beside_a_planted_infinity_on_a_later_step():
    model = Weights([0.0, 2.0, 3.0])
    guarded, bias = Guarded(model), torch.tensor([0.0, 0.0, -INF])

    def step(shift):
        return guarded.step(lambda: (((model.w + shift).log() + bias) * model.w[1] / 2).exp().sum())

    assert step(1.0).incident.action == "repaired"
    assert step(0.0).incident.action == "skipped"


def test_a_planted_infinity_that_reaches_the_loss_is_not_repaired():
    model = Weights([1.0, 2.0])
    assert_skips(model, lambda: (model.w - torch.tensor([INF, 0.0])).square().sum())


def logit(p):
    return torch.log(p / (1 - p))


def logit_without_grad(score):
    with torch.no_grad():
        return logit(score.sigmoid())


COMPUTED = {
    "rounding": lambda score, w: logit(score.sigmoid()),
    "under no_grad": lambda score, w: logit_without_grad(score),
    "in place": lambda score, w: score.clone().sigmoid_().logit_(),
    "an overflow": lambda score, w: (5 * score).exp().log() / 5,
    "a cast": lambda score, w: (1e4 * score).half().float() / 1e4,
    "moved about": lambda score, w: torch.cat([logit(score.sigmoid())[:1], score[1:]]).flip(0).flip(0) + 0,
    "a detached activation": lambda score, w: logit((score + 0 * w).sigmoid()).detach(),
    "the log of what only looks like a mask": lambda score, w: -(score * -6).sigmoid().clamp(max=1).log() / 6,
    "beside a written one": lambda score, w: logit(score.sigmoid()) + torch.tensor([0.0, -INF]),
}


@in_both_loops
@pytest.mark.parametrize("feature", COMPUTED.values(), ids=COMPUTED)
def test_an_infinity_that_the_step_computed_is_not_planted(feature, has_closure):
    model, score = Weights([0.1]), torch.tensor([18.0, -3.0])

    def loss(x, w):
        return (x * w).sigmoid().sum()

    wide = Weights(model.w.detach().double())
    expected = plain_gradient(wide, lambda: loss(feature(score.double(), wide.w).nan_to_num(0, 18, -1e9), wide.w))
    written = torch.tensor([INF, 1.0])
    run = AfterARepair(model, lambda: loss(written, model.w), has_closure)
    got = run.step(lambda: loss(feature(score, model.w), model.w))
    assert got is None or torch.allclose(got, expected.float(), rtol=1e-2)


def test_a_swap_for_a_selection_does_not_take_a_computed_infinity():
    """Such a swap's pass hears only its own sites."""
    model, score = Weights([0.1]), torch.tensor([18.0, -3.0])

    def loss(x, kept):
        return (x * model.w)[kept].sigmoid().sum()

    guarded = Guarded(model)
    assert guarded.step(lambda: loss(torch.tensor([NAN, 1.0]), 1)).incident.action == "repaired"
    got = guarded.step(lambda: loss(logit(score.sigmoid()), slice(None))).gradient
    assert got is None or torch.allclose(got, plain_gradient(model, lambda: loss(score, slice(None))).clone())


BIASES = {
    "full": lambda: torch.full((2, 3), -INF).triu(1),
    "the log of a mask": lambda: torch.ones(2, 3).tril().log(),
    "in place": lambda: torch.ones(2, 3).tril_().log_().mul_(2),
    "a sum of two": lambda: torch.where(HIDDEN, -INF, 0.0) + torch.where(HIDDEN, -INF, SCORES.exp()).half(),
}


@in_both_loops
@pytest.mark.parametrize("bias", BIASES.values(), ids=BIASES)
def test_a_bias_that_the_step_writes(bias, has_closure):
    model = Weights([1.5])

    def loss():
        return cross_entropy((SCORES + bias()) * model.w)

    expected = plain_gradient(model, lambda: cross_entropy((SCORES + bias().nan_to_num(0, 0, -6e4)) * model.w))
    torch.testing.assert_close(AfterARepair(model, loss, has_closure).step(loss), expected)
