"""Immaterial judges what the planted values do by themselves, whatever the units and the neighbours."""

import pytest
import torch
import torch.nn.functional as F
from harness import Guarded, Weights, assert_repairs

SCALES = [1e-12, 1e-4, 1.0, 1e4, 1e12]
MATERIAL = {
    "other units": lambda w, k: ((w[0] / k).sqrt() * k**0.5) ** 2 + w[1],
    "a factor before the root": lambda w, k: (w[0] / k).sqrt() + w[1],
    "a large neighbour": lambda w, k: w[0].sqrt() + k * w[1],
    "a neighbour in its own element": lambda w, k: w[0].sqrt() + k * w[0],
    "beside a root that cancels": lambda w, k: w[0].sqrt() / k + (w[1] * w[1] - 2 * w[1] + 1).sqrt(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("loss", MATERIAL.values(), ids=MATERIAL)
def test_no_scale_hides_a_slope_that_matters(loss, dtype):
    for scale in SCALES:
        model = Weights(torch.tensor([0.0, 1.0], dtype=dtype))
        incident = Guarded(model).step(lambda model=model, scale=scale: loss(model.w, scale)).incident
        assert incident.action == "skipped", (scale, incident.reason)


def test_an_effect_that_fades_away_in_float16_proves_nothing():
    model = Weights(torch.tensor([0.0, 1.0], dtype=torch.float16))

    def loss():
        x = model.w[0]
        for _ in range(8):
            x = x * 0.02
        return x.sqrt() + model.w[1]

    assert Guarded(model).step(loss).incident.action == "skipped"


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_no_scale_prevents_a_repair(scale):
    model, x = Weights([1.0, 2.0]), torch.tensor([[3.0, 4.0], [0.0, 0.0]]) * scale
    assert_repairs(
        model,
        lambda: (x * model.w).square().sum(1).sqrt().sum() / scale,
        lambda: (x * model.w).norm(dim=1).sum() / scale,
        "convention",
    )


def test_an_effect_that_is_only_the_rounding_of_a_cancellation():
    """The cosine of a vector with itself has no slope, but its terms cancel only to rounding."""
    model = Weights([0.3, 0.7, 1.9])
    x = next(x for x in torch.rand(99, 3) if F.normalize(x * model.w, dim=0).square().sum() == 1)

    def loss():
        return F.normalize(x * model.w, dim=0).square().sum().acos() + model.w.sum()

    outcome = Guarded(model).step(loss)
    assert outcome.incident.fidelity == "convention", outcome.incident.reason
    torch.testing.assert_close(outcome.gradient, torch.ones(3))
