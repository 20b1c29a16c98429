"""A repair in a wider type leaves labels, masks, indices and casts as written. The answer is the fix by hand."""

import pytest
import torch
import torch.nn.functional as F
from harness import Guarded, Weights, assert_skips, plain_gradient
from in_float64 import BRAIN, HALF, SINGLE, assert_near, in_double
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

SCORES = [0.1, 0.7, 0.9, 0.3, -999.9, 0.6, 2.3, 1.1]
SCRIPTS = torch.jit.CompilationUnit(
    "def label(x):\n    return (x * 10 >= 7).float()\ndef double(x):\n    return x.mul_(2)\n"
)


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x * 10).floor()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() <= 0.1)


def edited(x):
    y = x * 10
    y[1:].floor_()
    return y


def assigned(x):
    rounded = torch.empty_like(x, dtype=BRAIN)
    rounded[:] = x
    return (x - rounded) * 1e3


def tied(x):
    """All are equal in float32, and rise in float64."""
    return x.abs() * 0 + 1 + torch.arange(len(x), device=x.device) * 1e-9


def steered(x):
    return x * (2 if (x[1] * 10).item() >= 7 else 5) * (3 if float((x[2] * 10).detach()) >= 9 else 7)


DECISIONS = {
    "a threshold": lambda x: (x >= 0.7).float(),
    "a threshold on a product": lambda x: (x * 3 >= 2.1).float() + (x * 10 >= 7),
    "a sentinel": lambda x: (x * 1 != -999.9).float(),
    "a sentinel that was filled in": lambda x: (x.masked_fill(x > 1, 0.7) == x[1]).float(),
    "a class": lambda x: (x * 10).long().float(),
    "buckets": lambda x: torch.bucketize(x * 10, torch.arange(12.0, device=x.device), right=True).float(),
    "a floor": lambda x: (x * 10).floor() + (x * 10).ceil() + (x * 5).round(),
    "a floor in place": edited,
    "a quotient's floor": lambda x: x.detach() // 0.1 + torch.div(x, 0.3, rounding_mode="floor"),
    "a remainder": lambda x: (x * 10) % 1 + (x * 10).frac(),
    "a sign": lambda x: (x * 10 - 7).sign() + torch.heaviside(x.detach() * 10 - 9, x.new_tensor(0.5)),
    "an argmax": lambda x: F.one_hot(tied(x).argmax(), len(x)).float(),
    "a maximum's place": lambda x: x * (tied(x).max(0).indices + 1),
    "an order": lambda x: tied(x).sort(descending=True, stable=True).indices.float(),
    "the best few": lambda x: x * tied(x).topk(3).indices.sum(),
    "distinct values": lambda x: x * len(tied(x).detach().unique()),
    "numbers that steer a branch": steered,
    "a list": lambda x: x.new_tensor([int(each) for each in (x * 10).tolist()]),
    "a cast there and back": lambda x: (x - x.detach().bfloat16().float()) * 1e3,
    "a cast of a product": lambda x: (x * 1.1 - (x * 1.1).detach().half()) * 1e2,
    "a cast by an argument": lambda x: (x - torch.as_tensor(x.detach(), dtype=BRAIN)) * 1e3,
    "a cast by assignment": lambda x: assigned(x.detach()),
    "float8": lambda x: x.detach().clamp(-400, 400).to(torch.float8_e4m3fn).float(),
    "int8": lambda x: x + ((x * 10).clamp(-127, 127).to(torch.int8) / 10 - x).detach(),
    "torch's fake quantization": lambda x: torch.fake_quantize_per_tensor_affine(x * 1, 0.2, 0, -128, 127),
    "a custom function": Quantize.apply,
    "a weight on a clamp's bound": lambda x: x.clamp(-5, 0.1) * 100,
    "TorchScript": lambda x: SCRIPTS.label(x * 1),
    "an edit in TorchScript": lambda x: (y := x * 1, SCRIPTS.double(y))[0],
    "a draw": lambda x: torch.bernoulli(x.detach().sigmoid()),
    "a checkpoint": lambda x: checkpoint(lambda y: y * (y * 10).floor(), x, use_reentrant=False),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.large = nn.Parameter(torch.tensor([1.0, 2.0]))
        self.probe = nn.Parameter(torch.ones(len(SCORES)))
        self.scores = nn.Parameter(torch.tensor(SCORES))


@pytest.mark.parametrize("is_data", [True, False], ids=["of data", "of weights"])
@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_beside_the_culprit(name, is_data):
    model = Model()

    def loss(is_fixed=False):
        torch.manual_seed(0)
        decided = DECISIONS[name](model.scores.detach() if is_data else model.scores)
        logits = 100 * model.large
        return (decided * model.probe).sum() + (logits.logsumexp(0) if is_fixed else logits.exp().sum().log())

    expected = plain_gradient(model, lambda: loss(is_fixed=True))
    guarded = Guarded(model)
    for _ in range(2):
        outcome = guarded.step(loss)
        assert outcome.gradient is not None, outcome.incident.reason
        assert_close(outcome.gradient, expected, rtol=1e-4, atol=1e-4 if is_data else 1e-2)


@pytest.mark.parametrize("decides", [True, False])
def test_a_transform_may_compute_on_wide_values_but_not_decide(decides):
    def loss(w):
        weigh = torch.vmap(lambda x: (x >= 0.7) * x if decides else x.sin())
        return (weigh(1 * w.new_tensor([0.7, 0.9])) * w).sum() + (100 * w).exp().sum().log()

    model = Weights([1.0, 2.0])
    if decides:
        assert "decides_in_a_transform" in assert_skips(model, lambda: loss(model.w)).reason_codes
    else:
        assert_near(Guarded(model).step(lambda: loss(model.w)).gradient, in_double(loss, model.w), 1e-6)


def test_an_edit_through_numpy_is_not_lost():
    def loss(w):
        mask = torch.zeros(2)
        mask.numpy()[0] = 1
        return (mask * w).sum() + (100 * w).exp().sum().log()

    model = Weights([1.0, 2.0])
    assert "edited_through_numpy" in assert_skips(model, lambda: loss(model.w)).reason_codes


def softplus(z):
    return (1 + z.exp()).log()


def test_a_decision_after_the_scope_stays_as_written_in_the_rows_that_were_finite():
    model = Weights(torch.cat([torch.linspace(0.5, 3, 64), torch.tensor([30.0])]).half())
    thresholds = softplus(model.w.detach()).nan_to_num(posinf=1)

    def loss():
        y = softplus(model.w)
        return (y * (1 + (y == thresholds))).sum()

    slopes = model.w.detach().double().sigmoid()
    expected = torch.cat([2 * slopes[:-1], slopes[-1:]])
    assert_close(Guarded(model).step(loss).gradient.double(), expected, rtol=1e-2, atol=0)


def test_a_decision_on_a_repaired_value_reads_that_value():
    def loss(w):
        energies = (300 * w).square()
        return w[0] * energies[energies.argmax()].log() * (energies[0] < 1e5) + energies.max(0).values.log()

    model = Weights(torch.tensor([1.0, 3.0, 2.0], dtype=HALF))
    assert_near(Guarded(model).step(lambda: loss(model.w)).gradient, in_double(loss, model.w), 1e-2)


@pytest.mark.parametrize("is_only_logged", [True, False])
def test_a_decision_that_a_swallowed_overflow_has_turned(is_only_logged):
    """As written the share is 0, and in truth it is 0.8. Neither can be taken if the gradient depends on it."""

    def loss(w):
        total = (150 * w).square().sum()
        is_large = 9e4 * (w[1] / 2 / total) > 0.5
        return w[0] * total.log() * (1 if is_only_logged else 1 + is_large)

    model = Weights(torch.tensor([1.0, 2.0], dtype=HALF))
    if is_only_logged:
        assert_near(Guarded(model).step(lambda: loss(model.w)).gradient, in_double(loss, model.w), 1e-2)
    else:
        assert_skips(model, lambda: loss(model.w))


def test_a_narrowing_cast_that_overflows_is_repaired_and_rounds_the_rest():
    model = Weights([1.0001, 700.0])
    gradient = Guarded(model).step(lambda: (100 * model.w).half().float().square().sum().log()).gradient
    rounded = torch.tensor([100.0, 7e4])
    assert_close(gradient, 200 * rounded / rounded.square().sum(), rtol=1e-5, atol=0)


def test_data_that_is_finite_as_written_is_not_made_more_precise():
    model = Weights(torch.ones(5, dtype=HALF))
    places = torch.arange(4, dtype=HALF)

    def loss():
        return (model.w[:4] * (places * 3.3).sin()).sum() + (20 * model.w[4]).exp().log() / 20

    assert Guarded(model).step(loss).gradient[:4].equal((places * 3.3).sin())


def test_data_whose_rounding_decides_the_gradient_is_not_replaced():
    model = Weights(torch.ones(5, dtype=HALF))
    places = torch.arange(1500, 1504, dtype=HALF)
    assert_skips(model, lambda: (model.w[:4] * (places * 3.3).sin()).sum() + (20 * model.w[4]).exp().log() / 20)


@pytest.mark.parametrize(
    ("dtype", "of_data"),
    [
        (HALF, lambda x: ((x + 300).square().mean() - (x + 300).mean().square()).sqrt() * x),
        (HALF, lambda x: 300 * x / (300 * x).square().sum().sqrt() + (300 * x).square().log()),
        (SINGLE, lambda x: (-120 * x).softmax(0).log()),
        (BRAIN, lambda x: (1 - (4 * x).sigmoid()).log()),
    ],
    ids=["cancellation", "a swallowed overflow", "underflow", "saturation"],
)
def test_data_that_fails_is_wide_from_its_start(dtype, of_data):
    def loss(w):
        return (w * of_data(w.new_tensor([1.0, 2.125]))).sum()

    model = Weights(torch.tensor([1.0, 2.0], dtype=dtype))
    assert_near(Guarded(model).step(lambda: loss(model.w)).gradient, in_double(loss, model.w), 1e-2)


@pytest.mark.parametrize("seed", range(6))
def test_a_threshold_that_only_the_wide_type_has_is_compared_with_wide_values(seed):
    torch.manual_seed(seed)
    model, x = Weights(torch.eye(3) + 0.001 * torch.randn(3, 3)), torch.randn(8, 3)
    x[2] += 92

    def loss(w):
        powers = (x.to(w.dtype) @ w).exp()
        losses = -(powers / powers.sum(1, keepdim=True)).log()[:, 0]
        return losses[losses <= losses.median()].mean()

    wide = model.w.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(loss(wide), wide)
    gradient = Guarded(model).step(lambda: loss(model.w)).gradient
    torch.testing.assert_close(gradient, expected.flatten().float(), rtol=1e-2, atol=1e-3)


def test_a_count_that_python_reads_as_a_float_is_that_count():
    model, count = Weights([100.0, 1.0]), torch.tensor(3)
    gradient = Guarded(model).step(lambda: torch.log(1 + model.w.exp()).sum() * min(1, float(count) / 100)).gradient
    torch.testing.assert_close(gradient, 0.03 * model.w.detach().sigmoid())


def test_a_running_mean_that_its_type_cannot_hold_means_a_skip():
    model = Weights([100.0, 1.0])
    model.average = 1.0

    def loss():
        total = model.w.exp().sum()
        model.average = 0.5 * model.average + 0.5 * total.detach()
        return total / model.average

    assert ("average" in Guarded(model).step(loss).incident.reason, model.average) == (True, 1)


CHOICES_AMONG_SMALL_SHARES = {
    "the second expert": lambda shares: shares.topk(2).indices[1],
    "a hard negative": lambda shares: shares.detach().scatter(0, torch.tensor([1]), -1).argmax(),
    "a threshold": lambda shares: (shares > 0).sum(),
}


@pytest.mark.parametrize("choose", CHOICES_AMONG_SMALL_SHARES.values(), ids=CHOICES_AMONG_SMALL_SHARES)
@pytest.mark.parametrize(("dtype", "logits"), [(torch.float32, [70, 91, 77, 74]), (torch.float16, [0, 12, 2, 1])])
def test_the_zeros_that_a_division_by_an_overflow_leaves_choose_nothing(dtype, logits, choose):
    model = Weights(torch.tensor(logits).float())

    def loss():
        scores = model.w.to(dtype).exp()
        shares = scores / scores.sum()
        return shares[1] + model.w[0] * choose(shares)

    assert_skips(model, loss)
