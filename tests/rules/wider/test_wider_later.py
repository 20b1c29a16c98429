"""The steps that follow a repair in a wider type: healthy ones stay as written, and faulty ones get the whole proof."""

from unittest.mock import Mock

import pytest
import torch
from harness import Guarded, Weights, plain_gradient
from in_float64 import HALF, assert_near, in_double
from torch.testing import assert_close

from gradguard.repair.search import RepairSearch

RECALLED = 3
"""The passes of a step that needs no trace: the first, the reference and the repair."""


@pytest.fixture
def traces(monkeypatch):
    spy, traced = Mock(), RepairSearch._traced
    monkeypatch.setattr(RepairSearch, "_traced", lambda self, plan: (spy(), traced(self, plan))[1])
    return spy


def partition(x):
    return x.exp().sum().log()


def mean_square(x):
    return x.square().mean()


def test_a_healthy_step_is_bit_identical_and_a_faulty_one_is_counted_on_the_swap():
    model = Weights([0.3, 0.7])
    guarded = Guarded(model)
    assert guarded.step(lambda: partition(200 * model.w)).incident.action == "repaired"
    healthy = guarded.step(lambda: partition(3 * model.w))
    assert healthy.forwards == 1
    assert healthy.gradient.equal(plain_gradient(model, lambda: partition(3 * model.w)))
    later = guarded.step(lambda: partition(200 * model.w))
    assert (later.incident, later.forwards) == (None, RECALLED)
    assert_close(later.gradient, torch.tensor([0.0, 200.0]))
    assert [(each.site.op, each.mended_steps) for each in guarded.optimizer.swaps] == [("partition", 2)]


def test_a_swap_is_counted_only_where_it_is_needed():
    def other(x):
        return (1 + x.exp()).log().sum()

    model = Weights([0.3, 0.7])
    guarded = Guarded(model)
    for first, second in [(200, 1), (1, 200), (200, 1), (200, 1), (200, 200)]:

        def loss(w, first=first, second=second):
            return partition(first * w) + other(second * w)

        assert_near(guarded.step(lambda: loss(model.w)).gradient, in_double(loss, model.w), 1e-5)
    assert sorted(each.mended_steps for each in guarded.optimizer.swaps) == [2, 4]


@pytest.mark.parametrize(
    "other",
    [
        lambda w, size: size**2 * w[1] / (size * w).square().sum(),
        lambda w, size: size * w[1] * (size * w).square().sum().rsqrt(),
        lambda w, size: size * w[1] * mean_square(1.5 * size * w) ** -0.5,
        lambda w, size: (w[1] * size * size * 2.5 / 60000).tanh(),
        lambda w, size: (w[1] * size * size * 2.5 / 60000).clamp(max=2),
    ],
    ids=["a quotient", "a root", "as it leaves the scope", "a tanh", "a clamp"],
)
def test_a_later_overflow_that_is_swallowed_outside_the_scope(other):
    def loss(w, size):
        return other(w, size) + (mean_square(150 * w) / 1e4).log() * w[0] / 10

    model = Weights(torch.tensor([1.0, 2.0], dtype=HALF))
    guarded = Guarded(model)
    for size in (4, 120, 120):
        outcome = guarded.step(lambda: loss(model.w, size))  # noqa: B023
        assert_near(outcome.gradient, in_double(lambda w: loss(w, size), model.w), 1e-2)  # noqa: B023
        assert size > 4 or [each.site.op for each in guarded.optimizer.swaps] == ["mean_square"]
    assert (outcome.incident, outcome.forwards) == (None, RECALLED)


def test_a_swallowed_overflow_that_spoils_only_a_small_element():
    def loss(w, size):
        return 50 * partition(w[:1] * 30) + (w[1] * size * size / 60000).tanh()

    model = Weights(torch.tensor([1.0, 1.0], dtype=HALF))
    guarded = Guarded(model)
    for size in (200, 270):
        gradient = guarded.step(lambda: loss(model.w, size)).gradient  # noqa: B023
        assert_close(gradient.double(), in_double(lambda w: loss(w, size), model.w), rtol=1e-2, atol=0)  # noqa: B023


def test_a_written_infinity_may_still_divide_beside_a_scope():
    def loss(w, far):
        return (mean_square(150 * w) / 1e4).log() * w[0] + (1 / (w + w.new_tensor([0, far]))).sum()

    model = Weights(torch.tensor([1.0, 2.0], dtype=HALF))
    guarded = Guarded(model)
    for far in (0, torch.inf):
        outcome = guarded.step(lambda: loss(model.w, far))  # noqa: B023
        assert_near(outcome.gradient, in_double(lambda w: loss(w, far), model.w), 1e-2)  # noqa: B023
    assert outcome.forwards == RECALLED


def test_a_later_answer_that_rounding_decides_is_skipped():
    def ratio(w, size):
        tail = (-size * w).exp()
        return ((1 + tail).log() / tail * w).sum() + (100 * w).exp().sum().log() / 100

    model = Weights([1.0, 1.0])
    guarded = Guarded(model)
    assert guarded.step(lambda: ratio(model.w, 1)).incident.action == "repaired"
    assert "rounding_decides" in guarded.step(lambda: ratio(model.w, 35)).incident.reason_codes


def test_a_later_gradient_beyond_the_bound_is_skipped():
    model = Weights([1.0, 2.0])
    guarded = Guarded(model)
    assert guarded.step(lambda: partition(100 * model.w)).incident.action == "repaired"
    assert "outlier" in guarded.step(lambda: 1e3 * partition(100 * model.w)).incident.reason_codes


def test_a_later_fault_in_a_module_that_the_policy_excludes_is_skipped():
    class Spread(torch.nn.Module):
        def forward(self, variance):
            return variance.log()

    def loss(module):
        x = model.w + 3e4
        return module(x.square().mean() - x.mean().square())

    model = Weights([1.0, 2.0])
    model.open, model.closed = Spread(), Spread()
    guarded = Guarded(model, {"modules": {"closed": {"actions": ["skip"]}}})
    assert guarded.step(lambda: loss(model.open)).incident.action == "repaired"
    assert guarded.step(lambda: loss(model.closed)).incident.action == "skipped"


def two_values(w, first, second):
    return (first * w[0]).exp().log() + (second * w[1]).exp().log()


def two_slopes(w, first, second):
    return (w[0] / first / first).log() + (w[1] / second / second).log()


@pytest.mark.parametrize(
    ("loss", "dtype", "size", "passes"), [(two_values, torch.float32, 100, 3), (two_slopes, HALF, 512, 4)]
)
def test_a_later_fault_at_another_site_in_the_scope_is_traced(traces, loss, dtype, size, passes):
    model = Weights(torch.tensor([1.0, 1.0], dtype=dtype))
    guarded = Guarded(model)
    for sizes, is_new in [((size, 1), True), ((size, 1), False), ((size, size), True), ((1, size), False)]:
        traces.reset_mock()
        outcome = guarded.step(lambda: loss(model.w, *sizes))  # noqa: B023
        assert_near(outcome.gradient, in_double(lambda w: loss(w, *sizes), model.w), 1e-2)  # noqa: B023
        assert (traces.called, outcome.forwards == passes, bool(outcome.incident)) == (is_new, not is_new, is_new)


@pytest.mark.parametrize(
    "now_and_then",
    [
        lambda h: torch.func.grad(lambda x: x @ torch.ones(2))(h.detach()),
        lambda h: h.register_hook(lambda gradient: gradient @ torch.eye(2)),
    ],
    ids=["a transform", "a hook"],
)
def test_code_that_cannot_take_a_wide_value_costs_a_step_and_not_the_run(now_and_then):
    def through_exp(w):
        return (100 * w).exp().log()

    def loss(more):
        more(h := through_exp(model.w))
        return h.sum()

    model = Weights([1.0, 2.0])
    guarded = Guarded(model)
    assert guarded.step(lambda: loss(len)).incident.action == "repaired"
    assert guarded.step(lambda: loss(now_and_then)).incident.action == "skipped"
    with pytest.raises(RuntimeError, match="invalid"):
        guarded.step(lambda: loss(lambda h: h.view(3)))
    outcome = guarded.step(lambda: loss(lambda h: h.detach().view(dtype=torch.int32) + torch.ones(2)))
    assert_close(outcome.gradient, torch.tensor([100.0, 100.0]))
