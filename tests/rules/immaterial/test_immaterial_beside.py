"""A zero slope that hides a singular one: only what their product comes to beside the point tells if it matters."""

import pytest
import torch
import torch.nn.functional as F
from harness import Guarded, Weights, assert_repairs, assert_skips, plain_gradient, stepper
from rules.later_steps import AfterARepair, in_both_loops
from torch import nn


def magnitude(x):
    return (x * x).sqrt()


def length(x):
    return x.square().sum(-1).sqrt()


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0


def signed_in_place(x):
    out = torch.zeros(2)
    out[:] = magnitude(x)
    out[x < 0] *= -1
    return out


def signed_through_a_view(x):
    out = torch.zeros(2, 2)
    out[0].copy_(magnitude(x))
    return out * x.sign()


def sign_without_grad(x):
    with torch.no_grad():
        sign = x.sign()
    return sign * magnitude(x)


MATERIAL = {
    "times a sign": lambda x: x.sign() * magnitude(x),
    "times a detached sign": lambda x: x.detach().sign() * magnitude(x),
    "times the sign of `data`": lambda x: x.data.sign() * magnitude(x),
    "times a sign without grad": sign_without_grad,
    "times a Function's sign": lambda x: Sign.apply(x) * magnitude(x),
    "a branch on the sign": lambda x: torch.where(x >= 0, 1.0, -1.0) * magnitude(x),
    "in place": signed_in_place,
    "through a view": signed_through_a_view,
    "copysign": lambda x: (1 + 0 * x).copysign(x) * magnitude(x),
    "polar": lambda x: magnitude(x) * torch.atan2(x.detach(), x.detach()).cos(),
    "an infinite slope behind a zero one": lambda x: (x**1.5).sqrt(),
    "the same on both sides": lambda x: (x.abs() ** 1.5).sqrt(),
    "a cusp": lambda x: (x * x) ** 0.25,
    "the root of a cube": lambda x: (x**3) ** (1 / 3),
    "the signed root of a cube": lambda x: x.sign() * (x.abs() ** 3) ** (1 / 3),
}


@pytest.mark.parametrize("before", [lambda w: w, lambda w: 2 * w], ids=["a weight", "an activation"])
@pytest.mark.parametrize("terms", MATERIAL.values(), ids=MATERIAL)
def test_a_slope_that_matters_beside_the_point(terms, before):
    model = Weights([0.0, 1.0])
    assert_skips(model, lambda: terms(before(model.w)).sum() + 1e4 * model.w.sum())


KINKS = {
    "a magnitude": (magnitude, torch.abs),
    "to the power of one": (lambda x: magnitude(x) ** 1, torch.abs),
    "in place": (lambda x: (x * x).mul_(4).sqrt_(), lambda x: 2 * x.abs()),
    "squared again": (lambda x: magnitude(x) ** 2, torch.square),
    "times its operand": (lambda x: x * magnitude(x), lambda x: x * x.abs()),
    "one-sided": (lambda x: magnitude(x * (x > 0)), torch.relu),
    "a root of a root": (lambda x: (x**4).sqrt().sqrt(), torch.abs),
    "with a cast": (lambda x: magnitude(x.double()).float(), torch.abs),
    "complex": (lambda x: magnitude((x * (1 + 0j)).real), torch.abs),
}


@pytest.mark.parametrize(("terms", "by_hand"), KINKS.values(), ids=KINKS)
def test_a_kink_gets_what_torch_gives_abs(terms, by_hand):
    model = Weights([0.0, 1.5])
    assert_repairs(
        model, lambda: (terms(model.w) + 1).sin().sum(), lambda: (by_hand(model.w) + 1).sin().sum(), "convention"
    )


def rounded_in_its_data(x):
    x = x.clone()
    x.data.round_()
    return x


def rounded_without_grad(x):
    x = x.clone()
    with torch.no_grad():
        return x.round_()


QUANTIZERS = {
    "a detached error": lambda x: x + (x.round() - x).detach(),
    "a detached copy": lambda x: x.round().detach() - x.detach() + x,
    "a copy of `data`": lambda x: x.data.round() + (x - x.data),
    "in place": lambda x: x.detach().round().sub_(x.detach()).add_(x),
    "a detached ratio": lambda x: (x + 1) * ((x.round() + 1) / (x + 1)).detach() - 1,
    "torch's own": lambda x: torch.fake_quantize_per_tensor_affine(x, 1.0, 0, -128, 127),
    "an edit of `data`": rounded_in_its_data,
    "an edit without grad": rounded_without_grad,
}


@pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
@pytest.mark.parametrize("sign", [torch.sign, lambda x: x.detach().sign()], ids=["sign", "detached sign"])
@pytest.mark.parametrize("calls", [1, 2], ids=["one call", "a second call for the sign"])
def test_a_straight_through_estimator_hides_no_slope(quantize, sign, calls):
    """The loss is `quantize(w).sum()`, whose gradient is 1 though its value does not move."""
    model = Weights([0.25, 1.25])

    def loss():
        x = quantize(model.w)
        return (magnitude(x) * sign(x if calls == 1 else quantize(model.w))).sum()

    assert_skips(model, loss)


@pytest.mark.parametrize("name", ["a detached error", "a detached copy", "in place", "torch's own"])
def test_a_kink_behind_a_straight_through_estimator(name):
    model, quantize = Weights([0.25, 1.25]), QUANTIZERS[name]
    assert_repairs(
        model, lambda: magnitude(quantize(model.w)).sum(), lambda: quantize(model.w).abs().sum(), "convention"
    )


def network_with_a_zero_head():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(8, 2))
    nn.init.zeros_(model[-1].weight)
    nn.init.zeros_(model[-1].bias)
    return model, torch.randn(6, 3), torch.randn(6)


@in_both_loops
@pytest.mark.parametrize("calls", [1, 2], ids=["one call", "a second call for the phase"])
def test_a_magnitude_is_repaired_and_the_real_part_is_not(has_closure, calls):
    model, x, y = network_with_a_zero_head()
    model.eval()

    def loss(with_phase, measure=length):
        out = model(x)
        other = (model(x) if calls == 2 else out).detach()
        factor = torch.atan2(other[:, 1], other[:, 0]).cos() if with_phase else 1
        return F.mse_loss(measure(out) * factor + out.sum(1), y)

    run = AfterARepair(model, lambda: loss(False), has_closure)
    assert run.step(lambda: loss(True)) is None
    got = run.step(lambda: loss(False))
    torch.testing.assert_close(got, plain_gradient(model, lambda: loss(False, lambda out: out.norm(dim=-1))))


def test_the_test_draws_the_same_dropout_and_no_more():
    model, x, y = network_with_a_zero_head()

    def loss(measure):
        torch.manual_seed(1)
        return F.mse_loss(F.dropout(measure(out := model(x)), 0.5) + out.sum(1), y)

    expected = plain_gradient(model, lambda: loss(lambda out: out.norm(dim=-1)))
    stream = torch.get_rng_state()
    guarded = Guarded(model)
    for _ in range(2):
        torch.testing.assert_close(guarded.step(lambda: loss(length)).gradient, expected)
        assert torch.get_rng_state().equal(stream)


def test_a_sign_that_is_taken_before_the_last_layer():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model[0].bias)

    def loss():
        hidden = model[0](torch.zeros(1, 1))
        return (hidden.sign() * magnitude(model[1](hidden))).sum()

    assert_skips(model, loss)


def test_a_layer_that_cannot_move_a_black_pixel():
    """Its output could take the root's slope to infinity, but no weight moves it."""
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([[0.0, 0.0], [1.0, 2.0]])
    model.weight.data.fill_(0.5)
    assert_repairs(model, lambda: model(x).sqrt().sum(), lambda: model(x[1]).sqrt().sum(), "convention")


ROUNDED = {
    "a saturated sigmoid": ([17.5, 1.0], lambda w: 1e4 * (1 - w.sigmoid()).sqrt()),
    "a saturated tanh": ([9.5, 1.0], lambda w: 1e4 * (1 - w.tanh().square()).sqrt()),
    "a cosine of nearly equal vectors": (
        [1.0, 1.0001],
        lambda w: F.cosine_similarity(w, torch.ones(2).to(w), 0).clamp(max=1).acos(),
    ),
    "an absorbed square": ([1e-4, 1.0], lambda w: ((1 + w * w) - 1).sqrt()),
}


@pytest.mark.parametrize(("start", "terms"), ROUNDED.values(), ids=ROUNDED)
def test_an_operand_that_only_rounding_put_on_the_pole(start, terms):
    model = Weights(start)
    wide = Weights(model.w.detach().double())
    expected = plain_gradient(wide, lambda: terms(wide.w).sum()).float()
    gradient = Guarded(model).step(lambda: terms(model.w).sum()).gradient
    assert gradient is None or torch.allclose(gradient, expected, rtol=1e-2)


def test_a_factor_of_data_that_has_underflowed_is_no_true_zero():
    model, distance = Weights([1.0] * 64), torch.tensor([110.0] + [0] * 63)

    def loss(w):
        return (w * (-distance.to(w)).exp()).prod() ** (1 / 64)

    wide = Weights(model.w.detach().double())
    expected = plain_gradient(wide, lambda: loss(wide.w)).float()
    gradient = Guarded(model).step(lambda: loss(model.w)).gradient
    assert gradient is None or torch.allclose(gradient, expected, rtol=1e-2)


def product_in_a_loop(factors):
    total = factors[0].clone()
    for each in factors[1:]:
        total = total * each
    return total


PRODUCTS = [torch.prod, product_in_a_loop, lambda x: x.cumprod(0)[-1], lambda x: x.diag().det()]
PRODUCTS += [lambda x: x.log().sum().exp()]


@in_both_loops
@pytest.mark.parametrize("product", PRODUCTS, ids=["prod", "a loop", "cumprod", "det", "exp"])
def test_a_geometric_mean_whose_product_underflows_in_float64_too(product, has_closure):
    model = Weights([0.5] * 40)

    def loss(scale):
        return product(model.w * scale) ** (1 / 40) + model.w.sum()

    step = stepper(model, has_closure)
    assert [step(lambda: loss(1e-9)) for _ in range(4)] == [None] * 4


@in_both_loops
def test_the_root_of_a_kernel_that_has_underflowed_is_still_negligible(has_closure):
    model, far = Weights([0.5, 1.0]), torch.tensor([0.0, 50.0])
    run = AfterARepair(model, loss := lambda: ((-(model.w + far).square()).exp() ** 0.5).sum(), has_closure)
    expected = plain_gradient(model, lambda: (-(model.w + far).square() / 2).exp().sum())
    torch.testing.assert_close(run.step(loss), expected)


@pytest.mark.parametrize(("dtype", "gap", "seed"), [(torch.float16, 1e-2, 0), (torch.bfloat16, 2e-2, 11)])
def test_two_prototypes_whose_distance_rounds_to_zero_still_push_each_other(dtype, gap, seed):
    torch.manual_seed(seed)
    direction, rows = torch.randn(4, 4), torch.randn(4, 4)
    rows[1] = rows[0] + gap * direction[0]
    model, exact = Weights(rows.to(dtype)), Weights(rows.to(dtype).double())

    def loss():
        products = model.w @ model.w.T
        return (products.diag()[:, None] + products.diag() - 2 * products).clamp(min=0).sqrt().sum()

    expected = plain_gradient(exact, lambda: (exact.w[:, None] - exact.w).norm(dim=-1).sum())
    torch.testing.assert_close(Guarded(model).step(loss).gradient.double(), expected, rtol=0, atol=0.05)
