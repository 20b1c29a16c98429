import pytest
import torch
from harness import Guarded, Weights, assert_repairs, assert_skips
from torch import nn
from torch.utils.checkpoint import checkpoint

POINTS = torch.tensor([[3.0, 4.0], [0.0, 0.0], [1.0, 1.0]])


def length(x):
    return (x * x).sum(-1).sqrt()


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_length_of_a_zero_vector(reentrant):
    model = Weights([1.0, 2.0])
    measure = length if reentrant is None else lambda x: checkpoint(length, x, use_reentrant=reentrant)
    loss, by_hand = lambda: measure(POINTS * model.w).sum(), lambda: (POINTS * model.w).norm(dim=-1).sum()
    assert_repairs(model, loss, by_hand, "convention", needs_a_trace=bool(reentrant))


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_proof_leaves_no_trace_in_a_checkpointed_batch_norm(reentrant):
    def statistics(measure, guarded):
        model = Weights([1.0, 2.0])
        model.norm = nn.BatchNorm1d(2)

        def loss():
            block = lambda x: measure(x).sum() + model.norm(x).sin().sum()  # noqa: E731
            return checkpoint(block, POINTS * model.w, use_reentrant=reentrant)

        step = Guarded(model).step if guarded else lambda loss: loss().backward()
        step(loss)
        step(loss)
        return model.norm.state_dict()

    torch.testing.assert_close(statistics(length, True), statistics(lambda x: x.norm(dim=-1), False))


def test_an_exact_rule_wins_where_both_apply():
    model = Weights([1.0, 2.0])
    assert_repairs(model, lambda: length(POINTS * model.w)[::2].sum(), lambda: length(POINTS[::2] * model.w).sum())


def test_a_mask_before_the_root_is_no_selection_of_it():
    model, mask = Weights([1.0, 4.0]), torch.tensor([0.0, 1.0])
    assert_repairs(model, lambda: (model.w * mask).sqrt().sum(), lambda: model.w[1].sqrt(), "convention")


MATERIAL = {
    "an infinite slope": lambda w: w.sqrt().sum(),
    "two roots that hide each other": lambda w: (w.sqrt() * (2 * w).sqrt()).sum(),
    "two slopes that cancel": lambda w: (w.sqrt().exp() + (-w.sqrt()).exp()).sum(),
    "a faint term": lambda w: (w - 3).square().sum() + 1e-7 * w.sqrt().sum(),
    "the only element with a residual": lambda w: (w.sqrt() ** 2 - 1).square().sum() + 1e3 * w[1],
}


@pytest.mark.parametrize("loss", MATERIAL.values(), ids=MATERIAL)
def test_a_slope_that_matters(loss):
    model = Weights([0.0, 1.0])
    assert_skips(model, lambda: loss(model.w))


def test_one_material_element_among_a_million():
    model, x = Weights([0.0]), torch.ones(1_000_000)
    x[17] = 0
    assert_skips(model, lambda: (x + model.w).sqrt().mean())


def test_a_slope_that_merely_overflows():
    model = Weights([0.0, 95.0])
    outcome = Guarded(model).step(lambda: -model.w.softmax(0).log()[0])
    assert (outcome.incident.culprits[0].rule, outcome.gradient.tolist()) == ("wider", [-1, 1])

    model = Weights(torch.tensor([0.0, 720.0], dtype=torch.float64))
    assert "slope_overflowed" in assert_skips(model, lambda: -model.w.softmax(0).log()[0]).reason_codes


SQUARES = {
    "product": lambda x: (x * x).sum(-1),
    "power": lambda x: x.square().mean(-1),
    "dot": lambda x: torch.einsum("ij,ij->i", x, x),
    "variance": lambda x: x.var(-1),
}


@pytest.mark.parametrize("squares", SQUARES.values(), ids=SQUARES)
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-25), (torch.bfloat16, 1e-25), (torch.float16, 2e-5)])
def test_an_operand_that_is_zero_only_by_underflow(squares, dtype, size):
    """The true slope is a unit vector. A row of true zeros, at the same site, is still repaired."""
    model = Weights(torch.tensor([1.0, 2.0], dtype=dtype))
    guarded = Guarded(model)

    def step(row):
        return guarded.step(lambda: squares(torch.tensor([[3.0, 4.0], row], dtype=dtype) * model.w).sqrt().sum())

    assert step([0, 0]).incident.fidelity == "convention"
    tiny = step([size, 2 * size])
    assert (tiny.incident.fidelity, tiny.incident.culprits[0].rule) == ("exact", "wider")
    weights = model.w.detach().double().requires_grad_()
    squares(torch.tensor([[3.0, 4.0], [size, 2 * size]], dtype=dtype).double() * weights).sqrt().sum().backward()
    torch.testing.assert_close(tiny.gradient, weights.grad.to(dtype))
    assert step([0, 0]).gradient.isfinite().all()


def test_the_swap_does_not_carry_its_verdict_over():
    model = Weights([0.0])
    guarded = Guarded(model)

    def step(radicand):
        return guarded.step(lambda: radicand(model.w).sqrt().sum() + model.w.sum())

    assert step(torch.square).incident.fidelity == "convention"
    assert step(lambda w: 2 * w).incident.action == "skipped"
    assert step(torch.square).gradient.tolist() == [1]


def test_a_gradient_that_is_differentiated_again():
    """The first derivative of `length ** 2` is 0 at the origin, but the second is 2."""
    model = Weights([0.0, 0.0])

    def loss():
        return torch.autograd.grad(length(model.w) ** 2, model.w, create_graph=True)[0].sum()

    assert_skips(model, loss)


def test_a_policy_can_refuse_conventions():
    model = Weights([1.0, 2.0])
    outcome = Guarded(model, {"repair": {"accept": ["exact"]}}).step(lambda: length(POINTS * model.w).sum())
    assert outcome.incident.action == "skipped"
    assert "exact repairs only" in outcome.incident.reason
    assert "needs_convention" in outcome.incident.reason_codes
