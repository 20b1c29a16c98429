import pytest
import torch
from harness import NAN, Guarded, Weights
from torch import nn

from gradguard import GuardWarning

POINT, TARGET = torch.tensor([1.0, 0.0, 0.0]), torch.tensor([0.0, 1.0, 0.0])


def rotated(vector, at_zero):
    angle = vector.square().sum(-1, keepdim=True).sqrt()
    turned = POINT * angle.cos() + torch.linalg.cross(vector / angle, POINT.expand_as(vector)) * angle.sin()
    return torch.where(angle > 0, turned, at_zero)


def test_a_rotation_that_starts_at_zero_is_reported_once():
    model = Weights([[0.0, 0.0, 0.0], [0.1, 0.2, 0.3]])
    guarded = Guarded(model)
    with pytest.warns(GuardWarning, match=r"3 element\(s\) of `w` had exactly zero gradient") as caught:
        for _ in range(15):
            guarded.step(lambda: (rotated(model.w, POINT) - TARGET).square().sum())
    assert len(caught) == 1


def test_a_first_order_branch_is_not_frozen():
    model = Weights([[0.0, 0.0, 0.0]])
    guarded, target = Guarded(model), torch.tensor([0.3, 0.5, 0.7])
    for _ in range(8):  # any GuardWarning fails a test
        outcome = guarded.step(lambda: (rotated(model.w, POINT + model.w) - target).square().sum())
    assert outcome.gradient.all()


def test_weights_behind_a_dead_relu_are_not_blamed_on_the_repair():
    model, x = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1)), torch.rand(6, 2)
    model[0].bias.data = torch.tensor([-9.0, 2.0, 2.0, 2.0])
    guarded, labels = Guarded(model), torch.tensor([[NAN]] + [[1.0]] * 5)
    for _ in range(8):
        guarded.step(lambda: (model(x) - labels).square()[1:].sum())
    assert model[2].weight.grad[0, 0] == 0
