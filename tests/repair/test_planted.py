import math

import pytest
import torch
from harness import INF, Guarded, Weights, assert_repairs, assert_skips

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
