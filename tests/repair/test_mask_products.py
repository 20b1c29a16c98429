import pytest
import torch
from harness import INF, NAN, Guarded, Weights, assert_repairs, assert_skips

KNOWN = torch.tensor([True, False, True])

PRODUCTS = {
    "float": lambda w, y: (w - y) ** 2 * KNOWN.float(),
    "boolean, on the left": lambda w, y: KNOWN * (w - y) ** 2,
    "integer": lambda w, y: torch.mul((w - y) ** 2, KNOWN.long()),
    "in place": lambda w, y: ((w - y) ** 2).mul_(KNOWN),
    "before the square": lambda w, y: ((w - y) * KNOWN) ** 2,
    "on each side": lambda w, y: (w * KNOWN - y * KNOWN) ** 2,
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("gap", [NAN, INF])
def test_missing_labels(product, gap):
    model, labels = Weights([1.0, 2.0, 3.0]), torch.tensor([0.0, gap, 1.0])
    assert_repairs(model, lambda: product(model.w, labels).sum(), lambda: (model.w - labels)[KNOWN].square().sum())


def test_a_batch_with_no_labels_at_all():
    model, labels = Weights([1.0, 2.0]), torch.tensor([NAN, NAN])
    assert_repairs(
        model, lambda: ((model.w - labels) ** 2 * labels.isfinite().float() + model.w).sum(), lambda: model.w.sum()
    )


def test_a_nan_that_the_mask_keeps():
    model = Weights([1.0, 2.0, 3.0])
    assert_skips(model, lambda: ((model.w - torch.tensor([NAN, NAN, 1.0])) ** 2 * KNOWN).sum())


@pytest.mark.parametrize("angles", [[0.0, 0.5], [0.0, 0.0]])
def test_a_zero_that_is_a_factor_of_a_limit(angles):
    model, angle = Weights([1.0, 2.0]), torch.tensor(angles)
    assert_skips(model, lambda: ((0.3 * angle).sin() * (model.w / angle.sin())).sum())


def test_a_mask_that_carries_a_gradient():
    model = Weights([1.0, 0.0])
    assert_skips(model, lambda: (model.w * torch.tensor([1.0, NAN])).sum())


def test_a_product_whose_nan_is_wanted_keeps_it():
    """Zero in its place would be counted by `nanmean`."""
    model, x = Weights([1.0, 2.0, 3.0]), torch.tensor([1.0, NAN, 2.0])
    assert_repairs(model, lambda: (model.w * x * KNOWN).nanmean(), lambda: (model.w[KNOWN] * x[KNOWN]).mean())


def test_with_finite_gradients_the_loss_is_only_observed():
    model, labels = Weights([1.0, 2.0, 3.0]), torch.tensor([0.0, NAN, 1.0])
    outcome = Guarded(model).step(lambda: ((model.w - labels).abs() * KNOWN).sum())
    assert (outcome.incident.action, outcome.gradient.tolist()) == ("observed", [1, 0, 1])
