import math

import pytest
import torch
import torchmetrics
from harness import INF, NAN, Guarded, Weights, assert_repairs, assert_skips, plain_gradient, stepper
from rules.later_steps import AfterARepair, in_both_loops
from torch import nn
from torch.utils.checkpoint import checkpoint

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


LABELS = torch.tensor([0.0, NAN, 1.0])


def masked(values, mask=KNOWN):
    return values * mask


HANDLED = {
    "nanmean": lambda terms, w: terms.nanmean(),
    "nan_to_num": lambda terms, w: terms.nan_to_num(3.0).square().sum(),
    "isnan": lambda terms, w: terms[~terms.isnan()].mean(),
    "a comparison": lambda terms, w: terms[terms == terms].mean(),
    "fmax": lambda terms, w: torch.fmax(terms, w - 9).sum(),
    "a branch": lambda terms, w: w.sum() if terms.sum().isnan() else terms.sum(),
    "a branch on its text": lambda terms, w: w.sum() if "nan" in str(terms.sum()) else terms.sum(),
    "a branch on a number": lambda terms, w: w.sum() if math.isnan(terms.sum().item()) else terms.sum(),
}


@in_both_loops
@pytest.mark.parametrize("handle", HANDLED.values(), ids=HANDLED)
def test_a_later_step_that_handles_the_nan_itself_is_left_alone(handle, has_closure):
    model = Weights([1.0, 2.0, 3.0])

    def healthy():
        return handle(masked(model.w - LABELS), model.w)

    expected = plain_gradient(model, healthy)
    run = AfterARepair(model, lambda: masked((model.w - LABELS) ** 2).sum(), has_closure)
    assert run.step(healthy).equal(expected)


def test_one_caller_needs_the_zero_and_another_the_nan():
    model = Weights([1.0, 2.0, 3.0])
    assert_repairs(
        model,
        lambda: masked((model.w - LABELS) ** 2).sum() + masked(model.w - LABELS).nanmean(),
        lambda: (model.w - LABELS)[KNOWN].square().sum() + (model.w - LABELS)[KNOWN].mean(),
    )


def test_a_product_that_is_wanted_both_ways_is_skipped():
    model = Weights([1.0, 2.0, 3.0])

    def loss():
        terms = masked((model.w - LABELS) ** 2)
        return terms.sum() + terms.nanmean()

    assert "nanmean" in assert_skips(model, loss).reason


@in_both_loops
@pytest.mark.parametrize("gate", [lambda w: (w * 200 - 300).sigmoid().detach(), lambda w: (w.data * 0).sin()])
def test_a_computed_factor_is_no_mask_on_a_later_step(gate, has_closure):
    model = Weights([2.0, 0.5, 3.0])
    run = AfterARepair(model, lambda: masked((model.w - LABELS) ** 2).sum(), has_closure)
    assert run.step(lambda: masked((model.w - LABELS) ** 2, gate(model.w)).sum()) is None


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x: checkpoint(f, x, use_reentrant=False)])
def test_masked_features_go_through_a_network(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 2))
    x = torch.stack([LABELS, torch.ones(3), 2 * LABELS])

    def loss(prepare):
        torch.manual_seed(0)
        return nn.functional.l1_loss(wrap(lambda x: model(prepare(x)))(x).log_softmax(1), -torch.ones(3, 2))

    assert_repairs(model, lambda: loss(masked), lambda: loss(lambda x: torch.where(KNOWN, x, 0)))


@in_both_loops
@pytest.mark.parametrize("mask", [torch.tensor([False, True]), torch.tensor([0.0, 1.0])], ids=["boolean", "float"])
def test_a_detached_factor_discards_no_slope_on_a_later_step(mask, has_closure):
    """`sqrt(w) * sqrt(w).detach()` has the slope 1/2 everywhere."""
    model = Weights([0.0, 1.0])

    def loss(factor_of):
        root = model.w.sqrt()
        return (root * factor_of(root)).sum()

    run = AfterARepair(model, lambda: loss(lambda _: mask), has_closure)
    assert run.step(lambda: loss(torch.detach)) is None


TWO_LABELS, SECOND = torch.tensor([float("nan"), 9.0]), torch.tensor([0.0, 1.0])


def second_error(w, labels=TWO_LABELS):
    return ((w - labels).square() * SECOND).sum()


@pytest.mark.parametrize(
    "read",
    [float, torch.Tensor.item, torch.Tensor.tolist, lambda x: math.sqrt(x.item()), lambda x: x.numpy().sum()],
    ids=["float", "item", "tolist", "math", "numpy"],
)
def test_a_branch_on_a_number_that_python_reads_goes_as_it_would_by_hand(read):
    model = Weights([1.0, 1.0])

    def loss(labels=TWO_LABELS):
        value = second_error(model.w, labels)
        return 0.1 * value if read(value.detach()) > 5 else value

    expected, guarded = plain_gradient(model, lambda: loss(TWO_LABELS.nan_to_num())), Guarded(model)
    torch.testing.assert_close([guarded.step(loss).gradient for _ in range(2)], [expected] * 2)


@pytest.mark.parametrize("read", [float, torch.Tensor.item, lambda x: 2 * x.item()], ids=["float", "item", "scaled"])
def test_a_later_threshold_that_leaves_the_nan_out_still_does(read):
    model = Weights([1.0, 1.0])
    guarded = Guarded(model)
    guarded.step(lambda: second_error(model.w))

    def loss():
        extra = second_error(model.w)
        return model.w.sum() + extra if read(extra.detach()) < 1000 else model.w.sum()

    outcome = guarded.step(loss)
    assert (outcome.gradient.tolist(), outcome.forwards) == ([1, 1], 1)


def test_a_number_for_the_log_is_right():
    model, log = Weights([1.0, 1.0]), []
    guarded = Guarded(model)

    def loss():
        log.append((value := second_error(model.w)).item())
        return value

    assert ([guarded.step(loss).gradient.tolist() for _ in range(2)], log) == ([[0, -16]] * 2, [64, 64])


def test_a_later_caller_that_tests_the_number_for_nan_still_sees_one():
    model = Weights([1.0, 1.0])
    guarded = Guarded(model)
    assert guarded.step(lambda: second_error(model.w)).incident.action == "repaired"

    def careful():
        value = second_error(model.w)
        return model.w.sum() if math.isnan(value.item()) else value

    assert guarded.step(careful).gradient.tolist() == [1, 1]


@pytest.mark.parametrize("has_closure", [True, False])
def test_a_test_for_nan_in_another_function_is_never_got_round(has_closure):
    model, log = Weights([1.0, 1.0]), []
    step = stepper(model, has_closure)

    def logged():
        value = second_error(model.w)
        log.append(value.item())
        return value / 2

    def careful():
        extra = second_error(model.w)
        return model.w.sum() + extra if math.isfinite(number_in(extra)) else model.w.sum()

    assert ([step(logged) for _ in range(4)][-1].tolist(), log[-1]) == ([0, -8], 64)
    assert step(careful).tolist() == [1, 1]


def number_in(value):
    return value.item()


@pytest.mark.filterwarnings("ignore:Encountered `nan`")
def test_a_metric_that_computes_its_own_masked_error_never_keeps_a_nan():
    model = Weights([1.0, 1.0])
    model.mean = torchmetrics.MeanMetric()
    guarded = Guarded(model)

    def step(loss):
        guarded.step(lambda: (model.mean.update(second_error(model.w).detach()), loss(model.w))[1])
        return model.mean.compute(), model.mean.weight

    assert step(second_error) == (64, 1)
    assert step(torch.sum) == (64, 1)  # a healthy step, whose NaN the metric drops


@pytest.mark.filterwarnings("ignore:Encountered `nan`")
def test_a_metric_of_the_masked_loss_gets_its_true_value():
    model = Weights([1.0, 1.0])
    model.mean = torchmetrics.MeanMetric()
    guarded = Guarded(model)

    def loss():
        model.mean(value := second_error(model.w))
        return value

    assert [guarded.step(loss).gradient.tolist() for _ in range(2)] == [[0, -16]] * 2
    assert (model.mean.compute(), model.mean.update_count) == (64, 2)
