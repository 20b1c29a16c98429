"""The rule Empty: each spelling of a mean, and each way into the loss, against the loss written by hand."""

import math

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from harness import NAN, Guarded, Weights, assert_skips, fit, plain_gradient
from masked_means import APPROXIMATE, Case
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gradguard import GradGuard, GuardedOptimizer


def assert_repairs(model, loss, by_hand, fidelity):
    """Each step gets the gradient and the loss of the fix by hand. Only the first is an incident."""
    assert not plain_gradient(model, loss).isfinite().all(), "the case must be broken to begin with"
    expected = plain_gradient(model, by_hand)
    guarded = Guarded(model)
    first = guarded.step(loss)
    later = guarded.step(loss)
    assert (first.incident.action, first.incident.fidelity) == ("repaired", fidelity), first.incident.reason
    assert (later.incident, later.forwards) == (None, 3)
    for outcome in (first, later):
        assert_close(outcome.gradient, expected, rtol=1e-4, atol=1e-6)
        assert_close(outcome.loss, by_hand().detach())
    return first.incident


def in_place(c):
    total = c.y.masked_fill(~c.none, 0).sum()
    total /= c.none.sum()
    return total


def in_a_loop(c):
    total, count = 0, 0
    for row, keep in zip(c.y, c.none, strict=True):
        total, count = total + row[keep].sum(), count + int(keep.sum())
    return total / count + (c.y * c.none).sum() / count


def by_class(c, least=0):
    sums, counts = c.x.new_zeros(3), c.x.new_zeros(3)
    for label, error in zip(c.labels.tolist(), c.y.sum(1), strict=True):
        sums[label] += error
        counts[label] += 1
    for label in range(3):
        sums[label] /= counts[label].clamp(min=least)
    return sums.sum()


def by_index(c, least=0):
    sums = c.x.new_zeros(3, 3).index_add_(0, c.labels, c.y)
    return (sums / torch.bincount(c.labels, minlength=3)[:, None].clamp(min=least)).mean()


def over_active_hinges(c):
    hinges = F.relu(c.y - 100)
    return hinges.sum() / (hinges > 0).sum()


def under_learned_weights(c):
    weights = c.y.sigmoid() * c.none
    return (weights * c.y).sum() / weights.sum()


def saving_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.dot.default])


def no_weight(c):
    return F.one_hot(c.labels[:1] + 1, 3)[0].float()


WHOLLY_EMPTY = {
    "over a count": Case.mean,
    "over a total": lambda c: torch.div((c.y * c.none.float()).sum(), (1 - (~c.none).float()).sum()),
    "over len": lambda c: (c.y * c.none).sum() / len(c.y[c.none]),
    "over numel": lambda c: (c.y * c.none).sum().div(c.y[c.none].numel()),
    "over a number": lambda c: (c.y * c.none).sum() / c.none.float().sum().item(),
    "over a share": lambda c: (c.y * c.none).mean() / c.none.float().mean(),
    "times a reciprocal": lambda c: (c.y * c.none).sum() * (1 / c.none.sum()),
    "times a power": lambda c: c.none.float().sum() ** -1 * (c.y * c.none).sum(),
    "divided first": lambda c: (c.y * c.none / c.none.sum()).sum(),
    "with scaled weights": lambda c: (c.y * (c.none / c.none.sum())).sum(),
    "a dot product": lambda c: c.y[0] @ c.none[0].float() / c.none[0].sum(),
    "masked first": lambda c: F.l1_loss(c.y * c.none, c.x * c.none, reduction="sum") / c.none.sum() + c.mean(),
    "squared after the mask": lambda c: ((c.y - c.x) * c.none).pow(2).sum() / c.none.sum(),
    "class weights": lambda c: F.cross_entropy(c.y, c.labels, no_weight(c)),
    "class weights, summed": lambda c: (
        F.nll_loss(c.y, c.labels, no_weight(c), reduction="sum") / no_weight(c)[c.labels].sum()
    ),
    "learned weights": under_learned_weights,
    "in a checkpoint": lambda c: checkpoint(lambda w: c.mean() * 2, c.w, use_reentrant=False),
    "in a reentrant checkpoint": lambda c: checkpoint(lambda w: c.mean(), c.w, use_reentrant=True),
    "in a selective checkpoint": lambda c: checkpoint(
        lambda w: WHOLLY_EMPTY["a dot product"](c) + c.mean(), c.w, use_reentrant=False, context_fn=saving_products
    ),
    "nanmean": lambda c: (c.y - c.x * NAN).square().nanmean(),
    "missing labels": lambda c: ((c.y - c.x * NAN).square() * c.none).sum() / c.none.sum(),
}
WITH_A_FINITE_GRADIENT = {
    "indexed": (lambda c: c.y[c.none].mean(), "the mask is empty"),
    "indexed, over len": (lambda c: c.y[c.none].sum() / len(c.y[c.none]), "the mask is empty"),
    "filled, in place": (in_place, "the mask is empty"),
    "hinges": (over_active_hinges, "the mask is empty"),
    "an empty input": (lambda c: F.mse_loss(c.y[:0], c.x[:0]), "the input is empty"),
    "ignored, summed": (
        lambda c: F.cross_entropy(c.y, c.labels * 0 - 100, reduction="sum") / (c.labels < 0).sum(),
        "every label is `ignore_index`",
    ),
    "ignored": (lambda c: F.cross_entropy(c.y, c.labels * 0 - 100), "every label is `ignore_index`"),
}
PARTLY_EMPTY = {
    "rows": lambda c, least=0: c.rows(least).mean(),
    "classes, in a loop": by_class,
    "classes, by index": by_index,
    "columns of a product": lambda c, least=0: (c.some @ c.y.T / c.some.sum(1, keepdim=True).clamp(min=least)).sum(),
    "the others squared": lambda c, least=0: (rows := c.rows(least)).sum() + rows[0].square(),
    "beside a discard": lambda c, least=0: (
        c.rows(least).sum() + torch.where(c.some > 0, (c.y.abs() * c.some.clamp(min=least)).log(), 0).sum()
    ),
}


@pytest.mark.parametrize("mean", [*WHOLLY_EMPTY.values(), in_a_loop], ids=[*WHOLLY_EMPTY, "in a loop"])
def test_a_mean_over_nothing_counts_as_zero(device, mean):
    c = Case(device)
    incident = assert_repairs(c.model, lambda: c.rest() + 3 * mean(c), c.rest, "convention")
    assert any(each.rule == "empty" and each.emptiness for each in incident.culprits)


@pytest.mark.parametrize("means", PARTLY_EMPTY.values(), ids=PARTLY_EMPTY)
def test_the_means_that_have_terms_keep_them(device, means):
    c = Case(device)
    assert_repairs(c.model, lambda: c.rest() - means(c) + c.mean(), lambda: c.rest() - means(c, least=1), "convention")


@pytest.mark.parametrize(("mean", "phrase"), WITH_A_FINITE_GRADIENT.values(), ids=WITH_A_FINITE_GRADIENT)
def test_a_finite_gradient_is_observed_unless_another_mean_spoils_it(mean, phrase):
    c = Case()
    incident = Guarded(c.model).step(lambda: c.rest() + mean(c)).incident
    assert (incident.action, incident.culprits[0].emptiness) == ("observed", phrase)
    assert_repairs(c.model, lambda: c.rest() + mean(c) + c.mean(), c.rest, "convention")


@pytest.mark.parametrize("policy", ["observe", {"repair": {"accept": ["exact"]}}])
def test_it_is_named_whatever_the_policy_accepts(policy):
    c = Case()
    incident = Guarded(c.model, policy).step(lambda: WHOLLY_EMPTY["class weights"](c)).incident
    assert (incident.fidelity, incident.culprits[0].emptiness) == (None, "every label's class weight is zero")
    assert policy == "observe" or "needs_convention" in incident.reason_codes


def into_a_buffer(c, mean):
    c.model.average.mul_(0.9).add_(0.1 * mean.detach())
    return mean


class ScaledByItself(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


VALUE_MATTERS = {
    "a gap": (lambda c, m: (c.y.mean() - m) ** 2, "`pow`"),
    "abs": (lambda c, m: (c.y.mean() - m).abs(), "`abs`"),
    "a hinge": (lambda c, m: F.relu(c.y.mean() + 9 - m), "`relu`"),
    "a hinge in place": (lambda c, m: (c.y.mean() + 9 - m).clamp_(min=0), "`clamp`"),
    "a learned factor": (lambda c, m: m * c.w[0], "empty_mean_scales_learned_factor"),
    "a learned divisor": (lambda c, m: m / c.w[0], "empty_mean_scales_learned_factor"),
    "a divisor": (lambda c, m: c.rest() / (1 + m), "empty_mean_is_divisor"),
    "detached": (lambda c, m: (1 + m.detach()) * c.rest(), "empty_mean_scales_learned_factor"),
    "compared": (lambda c, m: m + (m < 1) * c.rest(), "`lt`"),
    "item": (lambda c, m: (1 + m.item()) * c.rest(), "empty_mean_returns_through_item"),
    "item, through math": (lambda c, m: m + math.exp(m.item()) * c.rest(), "empty_mean_read_as_number"),
    "item, bounded": (lambda c, m: m + min(2, m.item() + 1) * c.rest(), "empty_mean_decides_branch"),
    "float, bounded": (lambda c, m: m + min(2, float(m.detach()) + 1) * c.rest(), "empty_mean_steers_step"),
    "a branch": (lambda c, m: m + (c.rest() if m < 1 else 0), "empty_mean_decides_branch"),
    "an index": (lambda c, m: m + c.w[torch.stack([m, c.rest()]).argmax()], "empty_mean_decides_branch"),
    "a filler": (lambda c, m: m + (torch.full_like(c.w, m.detach()) < 1).float() @ c.w, "`full_like`"),
    "item, as a filler": (
        lambda c, m: m + (c.w.new_full((3,), m.item()) < 1).float() @ c.w,
        "empty_mean_returns_through_item",
    ),
    "item, floored": (lambda c, m: m + (c.rest() if m.item() // 1 < 1 else 0), "empty_mean_decides_branch"),
    "a buffer": (into_a_buffer, "empty_mean_in_buffer"),
    "a function": (lambda c, m: ScaledByItself.apply(m), "empty_mean_in_hidden_code"),
    "a checkpoint": (lambda c, m: checkpoint(lambda w: (c.mean() - w).square().sum(), c.w, use_reentrant=False), "`sq"),
}
"""Each with the code of its doubt, or the op that the reason must name."""


@pytest.mark.parametrize(("way", "cause"), VALUE_MATTERS.values(), ids=VALUE_MATTERS)
def test_a_value_that_can_matter_is_skipped_unless_approximate_is_accepted(way, cause):
    c = Case()
    guarded = Guarded(c.model)
    for _ in range(2):  # the second time, a swap is at hand
        incident = guarded.step(lambda: c.rest() + way(c, c.mean())).incident
        assert incident.action == "skipped"
        assert "the mask is empty" in incident.reason
        if cause.startswith("`"):
            assert "empty_mean_in_nonlinear_op" in incident.reason_codes and cause in incident.reason
        else:
            assert cause in incident.reason_codes
        assert guarded.step(lambda: c.rest() + c.mean()).gradient is not None
    assert c.model.average == 1

    guarded = Guarded(c.model, APPROXIMATE)
    first, second = (guarded.step(lambda: c.rest() + way(c, c.mean())) for _ in range(2))
    c.mean = lambda: 0 * c.y.sum()
    assert (first.incident.fidelity, second.incident) == ("approximate", None)
    for outcome in (first, second):
        assert_close(outcome.gradient, plain_gradient(c.model, lambda: c.rest() + way(c, c.mean())))


def between_finished_losses(c, m):
    gentle, harsh = c.rest() + m, 2 * c.rest() + m
    return gentle if float(m.detach()) < 1 else harsh


def scaled_when_finished(c, m):
    loss = c.rest() + m
    return loss / 2 if float(m.detach()) < 1 else loss


@pytest.mark.parametrize(
    "loss", [between_finished_losses, scaled_when_finished, lambda c, m: m + max(0.1, math.exp(m.item())) * c.rest()]
)
def test_a_number_that_cannot_be_followed_is_put_to_the_test(loss):
    c = Case()
    assert "empty_mean_steers_step" in assert_skips(c.model, lambda: loss(c, c.mean())).reason_codes
    outcome = Guarded(c.model, APPROXIMATE).step(lambda: loss(c, c.mean()))
    assert outcome.incident.fidelity == "approximate"
    assert_close(outcome.gradient, plain_gradient(c.model, lambda: loss(c, 0 * c.y.sum())))


def test_a_step_that_cannot_take_the_zero_is_skipped():
    c = Case()

    def loss():
        print(-10 * math.log10((mean := c.mean()).item()))
        return c.rest() + mean

    incident = assert_skips(c.model, loss)
    assert "empty_mean_zero_raises" in incident.reason_codes and "raises ValueError" in incident.reason


def test_a_sum_that_is_written_out_is_a_mean_too():
    c = Case()

    def mean():
        total, count = c.x.new_zeros(3), c.x.new_zeros(3)
        for row, keep in zip(c.y, c.none, strict=True):
            total += row * keep
            count += keep
        return total / count

    assert_repairs(c.model, lambda: c.rest() + mean().sum(), c.rest, "convention")
    incident = assert_skips(c.model, lambda: (mean() * c.w).sum())
    assert "empty_mean_scales_learned_factor" in incident.reason_codes


NO_MEANS = {
    "sinc": lambda w, t: (torch.sin(w * t) / t).sum(),
    "sinc of sums": lambda w, t: torch.sin(w * t).sum() / t.sum(),
    "a constant sine": lambda w, t: (w * t.sin()).sum() / t.sum(),
    "a cosine": lambda w, t: (1 - torch.cos(w * t)).sum() / t.square().sum(),
    "a factor that cancels": lambda w, t: (w * t / t).sum(),
    "a summed factor that cancels": lambda w, t: w[0] * (s := t.sum()) / s,
    "a whole factor that cancels": lambda w, t: (w * (k := t.long()[0])).sum() / k,
    "a step in time": lambda w, t: (w * (t[0] - t[1])).sum() / (t[0] - t[1]),
    "a direction": lambda w, t: (w * t).sum() / t.norm(),
    "weights that underflow": lambda w, t: (w * (t - 1e4).exp()).sum() / (t - 1e4).exp().sum(),
    "weights that cancel": lambda w, t: (w[0] * (signs := t + torch.tensor([1, -1, 0]))).sum() / signs.sum(),
    "learned weights at zero": lambda w, t: ((gate := w - w.detach()) * w).sum() / gate.sum(),
    "class weights over an infinite total": lambda w, t: F.cross_entropy(
        w[None], t[:1].long(), (rarity := 1 / torch.tensor([2, 1, 0])) / rarity.sum()
    ),
    "class weights that underflow": lambda w, t: F.cross_entropy(w[None], t[:1].long(), (t - 1e4).exp()),
    "live terms": lambda w, t: (w - w.detach()).square().sum() / t.sum(),
}


@pytest.mark.parametrize("term", NO_MEANS.values(), ids=NO_MEANS)
def test_another_zero_over_zero_is_no_mean(term):
    model = Weights([0.5, -1.0, 2.0])
    incident = assert_skips(model, lambda: model.w.square().sum() + term(model.w, torch.zeros(3)))
    assert not incident.culprits[-1].emptiness


def test_logging_it_is_harmless():
    c, logged = Case(), []

    def if_nan(total):
        return float(total.detach()) if total.isnan() else None

    def loss():
        mean = c.mean()
        logged[:] = [mean.detach().clone(), round(mean.item() * 2, 3), f"{mean:.2f}", mean.exp(), float(mean.detach())]
        total = c.rest() + mean
        logged.append(if_nan(total))
        return total / 2

    assert_repairs(c.model, loss, lambda: c.rest() / 2, "convention")
    assert logged == [0, 0, "0.00", 1, 0, None]
    assert type(logged[1]) is float


@pytest.mark.parametrize("is_real", [torch.isfinite, lambda mean: not math.isnan(mean.item())])
def test_an_average_that_leaves_out_empty_means_gets_no_zero(is_real):
    c, seen = Case(), []

    def loss():
        if is_real(mean := c.mean()):
            seen.append(mean.detach())
        return c.rest() + mean

    assert "empty_mean_tested_for_nan" in Guarded(c.model).step(loss).incident.reason_codes
    assert not seen


def test_a_swap_leaves_alone_a_mean_that_the_code_deals_with():
    c = Case()
    guarded = Guarded(c.model)
    assert guarded.step(lambda: c.rows().mean()).incident.fidelity == "convention"
    outcome = guarded.step(lambda: c.rows().nanmean())
    assert_close(outcome.gradient, plain_gradient(c.model, lambda: c.rows(1).sum() / 3))


@pytest.mark.parametrize("way", [into_a_buffer, lambda c, m: (m - c.w).square().sum().backward()])
def test_a_use_after_backward_is_caught(way):
    c = Case()
    optimizer = Guarded(c.model).optimizer

    def closure():
        optimizer.zero_grad()
        loss = c.rest() + (mean := c.mean())
        loss.backward(retain_graph=True)
        way(c, mean)
        return loss

    optimizer.step(closure)
    assert optimizer.skipped
    assert "empty_mean_matters" in optimizer.incidents[0].reason_codes
    assert c.model.average == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_half_precision_under_a_loss_scale(device, dtype):
    c, scaler = Case(device), torch.amp.GradScaler(device.type, init_scale=64.0)
    optimizer = GuardedOptimizer(torch.optim.SGD([c.w], lr=0), c.model, scaler=scaler)

    def loss(least=0):
        with torch.autocast(device.type, dtype):
            return (c.some @ c.y.T / c.some.sum(1, keepdim=True).clamp(min=least).to(dtype)).mean()

    def closure():
        optimizer.zero_grad()
        scaler.scale(value := loss()).backward()
        return value

    expected = plain_gradient(c.model, lambda: loss(least=1))
    for _ in range(2):
        assert_close(optimizer.step(closure), loss(least=1))
        assert_close(c.w.grad, expected, rtol=1e-2, atol=0)
    assert ([each.fidelity for each in optimizer.incidents], optimizer.swaps[0].mended_steps) == (["convention"], 2)


class Logging(L.LightningModule):
    def __init__(self, least):
        super().__init__()
        self.net, self.least = Weights([0.5, -1.0, 2.0]), least

    def training_step(self, mask):
        errors = self.net.w.square()
        mean = (errors * mask).sum() / mask.sum().clamp(min=self.least)
        self.log("mean", mean, on_step=True, on_epoch=True, batch_size=3)
        self.log("number", mean.item())
        return errors.mean() + mean

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_lightning_accumulates_and_logs_the_zero(precision):
    masks = [torch.full((3,), float(each)) for each in (1, 1, 0, 1, 0, 0, 1, 0)]
    guard, guarded, by_hand = GradGuard(), Logging(0), Logging(1)
    options = {"accumulate_grad_batches": 2, "precision": precision}
    logged = [fit(*run, **options).callback_metrics for run in ((guarded, masks, guard), (by_hand, masks))]
    assert_close(guarded.net.w, by_hand.net.w)
    assert_close(logged[0]["mean_epoch"], logged[1]["mean_epoch"])
    assert ([each.fidelity for each in guard.incidents], guard.swaps[0].mended_steps) == (["convention"], 3)


def test_beside_an_overflow_it_is_never_repaired_wrongly():
    c = Case()
    guarded = Guarded(c.model)

    def loss(means, dtype=torch.float32):
        return (100 * c.y.to(dtype)).exp().sum().log() + means().mean()

    assert guarded.step(lambda: loss(lambda: c.rows(1))).incident.fidelity == "exact"
    expected = plain_gradient(c.model, lambda: loss(lambda: c.rows(1), torch.float64))
    for _ in range(2):
        if (gradient := guarded.step(lambda: loss(c.rows)).gradient) is not None:
            assert_close(gradient, expected)


def test_an_attack_and_its_training_share_the_mean():
    model, mask = Weights([1.0, 2.0]), torch.zeros(2)

    def loss(least=0):
        def criterion(x):
            z = model.w * x
            return (z - 1).square().mean() + (z.abs() * mask).sum() / mask.sum().clamp(min=least)

        x = torch.tensor([3.0, 4.0], requires_grad=True)
        (slope,) = torch.autograd.grad(criterion(x), x)
        return criterion(x.detach() + 0.3 * slope.sign())

    expected, guarded = plain_gradient(model, lambda: loss(least=1)), Guarded(model)
    torch.testing.assert_close([guarded.step(loss).gradient for _ in range(2)], [expected] * 2)
