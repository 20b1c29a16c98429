"""A swap that one head has earned does not change another head's step that cleans its own gradient."""

import pytest
import torch
from harness import NAN, plain_gradient, stepper
from torch import nn

LABELS = torch.tensor([[NAN, 1.0], [2.0, 3.0]])


def masked_error(output, labels):
    return (output - labels).square()[labels.isfinite()].mean()


class Cleaned(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.nan_to_num()


def hooked(x):
    x.register_hook(torch.nan_to_num)
    return x


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("clean", [Cleaned.apply, hooked, None], ids=["a Function", "a hook", "not at all"])
def test_a_second_head_on_the_same_line(clean, has_closure):
    torch.manual_seed(0)
    model = trunk, first, second = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    step = stepper(model, has_closure)

    def loss(first_labels, second_labels):
        features = trunk(torch.eye(2))
        output = (clean or torch.clone)(second(features)).softmax(1)
        return masked_error(first(features), first_labels) + masked_error(output, second_labels)

    def by_hand():
        features = trunk(torch.eye(2))
        error = (second(features).softmax(1) - LABELS.nan_to_num()).square()
        return masked_error(first(features), torch.ones(2, 2)) + error[LABELS.isfinite()].mean()

    def later():
        return loss(torch.ones(2, 2), LABELS)

    expected = plain_gradient(model, later if clean else by_hand)
    assert [step(lambda: loss(LABELS, torch.ones(2, 2))) for _ in range(3)][-1] is not None
    found = [step(later) for _ in range(3)]
    may_be_skipped = 0 if clean or has_closure else 2
    for gradient in found[may_be_skipped:]:
        torch.testing.assert_close(gradient, expected)
