"""Faults that only the number type causes, against the same step in float64 or a stable form."""

import copy
import linecache
import random
from pathlib import Path
from unittest.mock import Mock

import pytest
import stand_in
import torch
import torch.nn.functional as F
from harness import NAN, Guarded, Weights, assert_skips, fit, flat_gradient, plain_gradient
from in_float64 import BRAIN, HALF, SINGLE, assert_near, in_double
from lightning import LightningModule
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from user_code import git_apply, load, write_loss

import gradguard
from gradguard import GradGuard, GuardedOptimizer, GuardWarning
from gradguard.patch import suggest


def accumulated(w):
    total = torch.zeros(2, dtype=w.dtype, device=w.device)
    total[0] += (300 * w).square().sum()
    total[1:].add_((200 * w[1]) ** 2)
    return total[0] / total[1]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def clamped_to_its_type(w):
    x = 300 * (300 * w)
    if x.dtype == HALF:
        x = x.clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max - 1000)
    return (x.square() / x.square().sum())[0] + (w * 9e4).sum() / (w * 9e4)[0]


def penalty(w):
    (slope,) = torch.autograd.grad((x := 100 * w).exp().sum().log(), x, create_graph=True)
    return (slope * w).square().sum()


RANGE_FAULTS = {
    "a sum of squares": (HALF, lambda w: (w * (300 * w).square().sum().log()).sum()),
    "a quotient of overflows": (HALF, lambda w: (300 * w).prod() / (300 * w).square().sum()),
    "a pole by rounding": (HALF, lambda w: F.normalize(w * w.new_tensor([0.02, 1]), dim=0)[1].acos()),
    "beyond float32 too": (HALF, lambda w: (100 * w).exp().sum().log()),
    "edits in place": (HALF, accumulated),
    "a clamp to the type's range": (HALF, clamped_to_its_type),
    "a custom function": (HALF, lambda w: Cube.apply(100 * w).sum().log()),
    "saturation in bfloat16": (BRAIN, lambda w: -(1 - (4 * w).sigmoid()).log().sum()),
    "overflow in bfloat16": (BRAIN, lambda w: (64 * w).exp().sum().log()),
    "overflow": (SINGLE, lambda w: (100 * w).exp().sum().log()),
    "underflow": (SINGLE, lambda w: (-100 * w).exp().prod().log()),
    "cancellation": (SINGLE, lambda w: ((w + 3e4).square().mean() - (w + 3e4).mean().square()).log()),
    "a determinant": (SINGLE, lambda w: torch.det(torch.diag(w) * 1e-25).log()),
    "a maximum along a dimension": (SINGLE, lambda w: (100 * w).exp().expand(3, 2).max(1).values.log().sum()),
    "a minimum along a dimension": (SINGLE, lambda w: torch.min((100 * w).exp().expand(3, 2), dim=1)[0].log().sum()),
    "a slope that underflows in float32 too": (HALF, lambda w: (1 / (1 + (30 * w).exp())).log().sum()),
    "an underflow in backward that is harmless": (
        SINGLE,
        lambda w: (1 / (250 * w).exp() + (100 * w).exp().log()).sum(),
    ),
    "a gradient in the forward pass": (SINGLE, penalty),
    "beside a discarded NaN": (
        SINGLE,
        lambda w: (100 * w).exp().sum().log() + torch.where(w > 1, 1 / (w - 1), 0).sum(),
    ),
}


@pytest.mark.parametrize("name", RANGE_FAULTS)
def test_a_repair_equals_float64(device, name):
    dtype, loss = RANGE_FAULTS[name]
    model = Weights(torch.tensor([1.0, 2.0], dtype=dtype)).to(device)
    by_hand = (lambda w: (100 * w).logsumexp(0) + 1 / (w[1] - 1)) if "discarded" in name else loss
    guarded, expected = Guarded(model), in_double(by_hand, model.w)
    first, second = (guarded.step(lambda: loss(model.w)) for _ in range(2))
    assert (first.incident.action, first.incident.fidelity) == ("repaired", "exact"), first.incident.reason
    assert (first.incident.culprits[0].rule, second.incident) == ("wider", None)
    assert second.forwards < first.forwards
    for each in (first, second):
        assert (each.gradient.dtype, each.loss.dtype, model.w.dtype) == (dtype,) * 3
        assert_near(each.gradient, expected, 1e-4 if dtype is SINGLE else 1e-2)


def softplus_penalty(x):
    (slope,) = torch.autograd.grad((1 + x.exp()).log().sum(), x, create_graph=True)
    return (slope + x).sum()


@pytest.mark.parametrize(
    ("loss", "slope"),
    [(softplus_penalty, 1.0), (lambda x: (1 / (1 + x.exp())).log().sum(), -1.0)],
    ids=["differentiated twice", "differentiated once"],
)
def test_a_slope_that_underflows_in_float64_is_skipped(loss, slope):
    model = Weights([1.0])
    guarded = Guarded(model)
    assert_close(guarded.step(lambda: loss(model.w + 300)).gradient, torch.tensor([slope]))
    for each in (guarded, Guarded(model)):
        incident = each.step(lambda: loss(model.w + 400)).incident
        assert (incident.action, "rounding_decides" in incident.reason_codes) == ("skipped", True)


FORMULAS = [
    lambda x, y: x.exp().sum(-1).log() - y.mean(-1),
    lambda x, y: x.softmax(-1).log()[:, 0] * y[:, 0].tanh(),
    lambda x, y: x.sigmoid().log().mean(-1) + y.exp().log1p().mean(-1),
    lambda x, y: (x * y).sum(-1) / (x.square().sum(-1) * y.square().sum(-1)).sqrt(),
    lambda x, y: ((x @ y.T) / (x @ x.T).trace()).sum(-1),
    lambda x, y: (-x.abs()).exp().prod(-1).log(),
    lambda x, y: (x.exp() / (x.exp() + y.exp())).sum(-1) + x.mean(-1),
    lambda x, y: (1 - x.tanh().square()).log().sum(-1),
    lambda x, y: ((1 + (-x.abs()).exp()).log() / (-x.abs()).exp()).sum(-1) * y[:, 0],
]


def test_random_faults_are_repaired_to_the_true_gradient_or_skipped(sweep):
    """Three formulas can fail in float64 too, so their truth is a stable form."""
    stable = {
        1: lambda x, y: x.log_softmax(-1)[:, 0] * y[:, 0].tanh(),
        7: lambda x, y: (F.logsigmoid(2 * x) + F.logsigmoid(-2 * x)).sum(-1),
        8: lambda x, y: ((tail := (-x.abs()).exp().clamp(min=1e-12)).log1p() / tail).sum(-1) * y[:, 0],
    }
    repaired = broken = 0
    for seed in range(630 if sweep else 63):
        draw, index = random.Random(seed), seed % len(FORMULAS)
        dtype, size = draw.choice([HALF, BRAIN, SINGLE]), draw.choice([4, 16, 64, 128])
        torch.manual_seed(seed)
        model, data = Weights(torch.randn(2, 1, 4).to(dtype)), 2.0 ** torch.randint(-1, 2, (2, 3, 4)) * size

        def loss(w, formula=FORMULAS[index], data=data):
            return formula(*(w * data.to(w.dtype))).mean()

        if plain_gradient(model, lambda: loss(model.w)).isfinite().all():  # noqa: B023
            continue
        outcome = Guarded(model, {"reproducers": False}).step(lambda: loss(model.w))  # noqa: B023
        broken += 1
        if outcome.gradient is not None:
            repaired += 1
            expected = in_double(lambda w: loss(w, stable.get(index, FORMULAS[index])), model.w).flatten()  # noqa: B023
            gap = (outcome.gradient.double() - expected).norm()
            assert gap <= (1e-3 if dtype is SINGLE else 2e-2) * expected.norm() + 1e-7, (
                seed,
                outcome.gradient,
                expected,
            )
    assert repaired > 0.6 * broken > 12, (repaired, broken)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w: ((1 + (-120 * w).exp()).log() / (-120 * w).exp() * w).sum(),
        lambda w: ((x := (-120 * w).exp()).exp() - (-x).exp()).div(x).mul(w).sum(),
        lambda w: ((w + 1e8).square().mean() - (w + 1e8).mean().square() + 1e-60).abs().log() + w.sum(),
    ],
)
def test_an_answer_that_rounding_decides(loss):
    model = Weights([1.0, 2.0])
    assert_skips(model, lambda: loss(model.w))


def test_a_true_singularity_or_a_nan_input_costs_no_replay_in_a_wider_type():
    model, seen = Weights(torch.tensor([1.0, 2.0], dtype=HALF)), []
    mask, bad = torch.zeros(2, dtype=HALF), torch.tensor([1, NAN], dtype=HALF)

    def with_input():
        model.zero_grad()
        (loss := (model.w * bad).sum()).backward()
        return loss

    for loss in (
        lambda w: (w * mask).sum() / mask.sum(),
        lambda w: (w * mask).log().sum(),
        lambda w: w[:0].mean() * w[0],
    ):
        seen.append(Guarded(model, {"repair": {"accept": ["exact"]}}).step(lambda: loss(model.w)).incident)  # noqa: B023
    optimizer = Guarded(model).optimizer
    optimizer.step(with_input)
    assert [(each.action, each.replays) for each in (*seen, *optimizer.incidents)] == [("skipped", 1)] * 4


def test_a_gradient_that_is_finite_but_huge_is_skipped_in_training_and_in_a_replay():
    def loss(model, variables):
        return (model.w * variables["x"]).exp().sqrt().sum()

    model = Weights([1.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.0), model)
    for x in (1.0, 1.0, 12.0):

        def closure(x=x):
            optimizer.zero_grad()
            (value := loss(model, {"x": torch.tensor(x)}) + 0 * (model.w * 8 * x).exp().log().sum()).backward()
            return value

        optimizer.step(closure)
    (incident,) = optimizer.incidents
    assert (incident.action, "outlier" in incident.reason_codes) == ("skipped", True)
    again = gradguard.replay(
        incident.reproducer, Weights([0.0]), lambda m, v: loss(m, v) + 0 * (m.w * 8 * v["x"]).exp().log().sum()
    )
    assert again.incident.reason == incident.reason


def test_a_scope_that_is_finite_but_wrong_is_not_taken():
    """The second sum is no culprit: dividing by its overflow gives a finite zero."""

    def area(p):
        return p.sum().log()

    def both(w):
        p = w.sigmoid().repeat(60_000)
        return area(p) * w[0] / 10 + 30_000 * w[1] / p.square().sum()

    model = Weights(torch.tensor([1.0, 2.0], dtype=HALF))
    outcome = Guarded(model).step(lambda: both(model.w))
    assert outcome.incident.advice.startswith("compute `both`")
    assert_near(outcome.gradient, in_double(both, model.w), 1e-2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(8, 24), nn.BatchNorm1d(5)

    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        weights = F.dropout(((300 * q) @ (300 * k).mT / 9e4).softmax(-1), 0.2)
        self.last = weights.detach()
        return self.norm(weights @ v + 0.1 * torch.randn(v.shape, dtype=v.dtype) * torch.empty_like(v).uniform_())


class ScaledFirst(Attention):
    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        weights = F.dropout((q @ k.mT).softmax(-1), 0.2)
        self.last = weights.detach()
        return self.norm(weights @ v + 0.1 * torch.randn(v.shape, dtype=v.dtype) * torch.empty_like(v).uniform_())


class Net(nn.Module):
    def __init__(self, attention, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.attention, self.head, self.reentrant = nn.Linear(8, 8), attention(), nn.Linear(8, 1), reentrant

    def forward(self, x):
        x = self.first(x)
        x = self.attention(x) if self.reentrant is None else checkpoint(self.attention, x, use_reentrant=self.reentrant)
        return F.mse_loss(self.head(x).float(), torch.ones(4, 5, 1))


@pytest.mark.parametrize(
    ("precision", "reentrant"), [("true", None), ("true", True), ("autocast", False), ("scaler", None)]
)
def test_a_module_trains_as_its_fix_by_hand_with_the_same_draws_and_types(precision, reentrant):
    dtype = HALF if precision == "true" else SINGLE
    x, states = 3 * torch.randn(4, 5, 8).to(dtype), []
    for attention in (Attention, ScaledFirst):
        model, scaler = (
            Net(attention, reentrant).to(dtype),
            torch.amp.GradScaler("cpu", 64, enabled=precision == "scaler"),
        )
        optimizer, seen = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model, scaler=scaler), []

        def closure(model=model, scaler=scaler, optimizer=optimizer):
            optimizer.zero_grad()
            with torch.autocast("cpu", HALF, enabled=precision != "true"):
                loss = model(x)
            scaler.scale(loss).backward()
            return loss

        for _ in range(3):
            seen += [optimizer.step(closure).detach(), flat_gradient(model), model.attention.last]
        states.append(([*seen, *model.state_dict().values(), torch.rand(3)], optimizer, scaler.get_scale()))
    (ours, optimizer, scale), (theirs, _, their_scale) = states
    assert [(each.site.op, each.mended_steps) for each in optimizer.swaps] == [("Attention.forward", 3)]
    assert ([each.dtype for each in ours], scale) == ([each.dtype for each in theirs], their_scale)
    assert "`Attention.forward`" in optimizer.incidents[0].advice
    for new, old in zip(ours, theirs, strict=True):
        assert_near(new, old, 2e-2)


def test_a_checkpoint_inside_the_scope_recomputes_in_the_wider_type():
    def loss(w):
        return checkpoint(lambda x: x.square().sin().add(2) * x.square(), (w / 8).tanh(), use_reentrant=False).sum() + (
            checkpoint(torch.exp, 100 * w, use_reentrant=False).sum().log()
        )

    model = Weights([1.0, 2.0])
    assert_near(Guarded(model).step(lambda: loss(model.w)).gradient, in_double(loss, model.w), 1e-5)


def test_a_policy_can_exclude_the_op():
    model = Weights([1.0, 2.0])
    outcome = Guarded(model, {"repair": {"exclude": ["exp"]}}).step(lambda: (100 * model.w).exp().sum().log())
    assert (outcome.incident.action, outcome.incident.replays) == ("skipped", 1)


def test_a_device_without_float64(request):
    model, half = (Weights(torch.tensor([1.0, 2.0], dtype=each)).to(stand_in.device()) for each in (SINGLE, HALF))
    request.addfinalizer(stand_in.counters().reset)
    stand_in.counters().lacks_float64 = 1
    assert "no_float64" in assert_skips(model, lambda: (100 * model.w).exp().sum().log()).reason_codes
    gradient = Guarded(half).step(lambda: accumulated(half.w)).gradient
    assert_near(gradient, in_double(accumulated, half.w), 1e-2)


class Task(LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.w, self.loss = nn.Parameter(torch.tensor([1.0, 2.0])), loss
        self.passes = Mock()

    def training_step(self, x, index):
        self.passes()
        return self.loss(self.w, x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def test_a_checkpoint_keeps_the_scope_until_its_source_changes():
    file, data = write_loss("z = y.exp().sum()\nreturn z.log()"), [torch.tensor([100.0, 100.0])] * 2
    fit(Task(load(file).loss), data, GradGuard()).save_checkpoint("saved.ckpt")

    def resumed():
        linecache.clearcache()
        task, guard = Task(load(file).loss), GradGuard()
        guard.load_state_dict(torch.load("saved.ckpt")["callbacks"][guard.state_key])
        fit(task, data, guard)
        assert_close(task.w.detach(), torch.tensor([1.0, 1.98]))
        return task.passes.call_count

    assert resumed() == 3 * len(data)
    file.write_text(file.read_text().replace("z.log()", "z.log() + 1"))
    with pytest.warns(GuardWarning, match="source has changed"):
        assert resumed() > 3 * len(data)


@pytest.mark.parametrize(
    ("body", "form"),
    [
        ("z = y.exp().sum(1)\nreturn z.log().sum()", "logsumexp"),
        ("return torch.log(torch.sigmoid(-y)).sum()", "logsigmoid"),
        ("return (-y).softmax(1).log()[0, 1]", "log_softmax"),
        ("return torch.linalg.det(torch.diag(w) * (-x / 2).exp()).abs().log()", "slogdet"),
    ],
)
def test_the_patch_is_the_stable_form_and_a_replay_confirms_it(body, form):
    file, model, x = write_loss(body), Weights([1.0, 2.0]), torch.tensor([[120.0, 120.0]])
    linecache.clearcache()
    loss, optimizer = load(file).loss, Guarded(model).optimizer

    def closure():
        optimizer.zero_grad()
        (value := loss(model.w, x)).backward()
        return value

    optimizer.step(closure)
    (incident,) = optimizer.incidents

    def replayed():
        return gradguard.replay(incident.reproducer, copy.deepcopy(model), lambda m, v: load(file).loss(m.w, v["x"]))

    assert (form in incident.advice, replayed().culprits[0].rule) == (True, "wider")
    git_apply(suggest(incident).diff)
    assert form in Path(file).read_text()
    assert replayed().gradient_matches


def assigned(scores, hidden, least):
    scores = scores.clone()
    scores[hidden] = least
    return scores


MASKINGS = {
    "added": lambda s, hidden, least: s + hidden.to(s.dtype) * least,
    "subtracted in place": lambda s, hidden, least: s.sub_(hidden.to(s.dtype) * -least),
    "beside a bias": lambda s, hidden, least: s + (s.new_full((3,), 0.5) + hidden.to(s.dtype) * least),
    "filled": lambda s, hidden, least: s.masked_fill(hidden, least),
    "selected": lambda s, hidden, least: torch.where(hidden, torch.tensor(least, dtype=s.dtype), s),
    "assigned": assigned,
    "with a floor": lambda s, hidden, least: torch.max(s.masked_fill(hidden, -torch.inf), s.new_tensor(least)),
}


@pytest.mark.parametrize("masked", MASKINGS.values(), ids=MASKINGS)
def test_a_mask_of_the_types_least_value_still_hides_scores_that_are_beyond_it(masked):
    def loss(w):
        scores = (300 * w[0]) * w.new_tensor([-300, -300, 300])
        weights = masked(scores, torch.tensor([False, False, True]), torch.finfo(w.dtype).min).softmax(0)
        return weights @ w[1:] + (huge := (300 * w[0]).square()) / huge

    model = Weights(torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=HALF))
    guarded = Guarded(model)
    for _ in range(2):
        assert_near(guarded.step(lambda: loss(model.w)).gradient, torch.tensor([0, 0.5, 0.5, 0]), 1e-2)
