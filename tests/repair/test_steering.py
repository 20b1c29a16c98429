"""A NaN or an infinity that stands for a finite value must not choose the branch that is trained."""

import math
import warnings
from functools import cache, partial
from itertools import cycle

import numpy as np
import pytest
import torch
from harness import INF, NAN, Guarded, Weights, plain_gradient, stepper

from gradguard.core.first_passes import PATIENCE

LABELS = torch.tensor([[NAN, 3.0], [1.0, 2.0]])
KNOWN = LABELS.isfinite().float()


def errors(w, fix):
    return (w - (LABELS.nan_to_num() if fix else LABELS)).square() * KNOWN


def winner_takes_all(w, fix):
    with torch.no_grad():
        best = torch.stack([errors(-w, fix).sum(), errors(w, fix).sum()]).argmin()
    return ((torch.stack([-w, w])[best] - (LABELS.nan_to_num() if fix else LABELS)).square() * KNOWN).sum()


def small_losses(w, fix):
    rows = errors(w, fix).sum(1)
    return rows[rows < 100].mean()


def attack(w, fix):
    x = torch.ones(2, requires_grad=True)
    (slope,) = torch.autograd.grad(errors(w * x, fix).sum(), x)
    return ((w * (1 + 0.3 * slope.sign()) - (LABELS.nan_to_num() if fix else LABELS)).square() * KNOWN).sum()


def weights_from_an_empty_mean(w, fix):
    mask = torch.tensor([[1.0, 0.0]] * 2)
    count = mask.sum(0).clamp(min=fix)
    with torch.no_grad():
        weight = 1 + ((w * mask).sum(0) / count < 0.5).float()
    return (((w * mask).sum(0) / count + w.square()) * weight).sum()


def capped_softplus(w, fix):
    z = w * torch.tensor([0.5, 100.0])
    return (torch.nn.functional.softplus(z) if fix else torch.log(1 + z.exp())).clamp(max=1000).mean()


def best_permutation(w, fix):
    return min((errors(each, fix).sum() for each in (-w, w)), key=lambda loss: loss.item())


def rows_with_an_empty_mean(w, fix):
    mask = torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    rows = (w.square() * mask).sum(1) / mask.sum(1).clamp(min=fix)
    return rows[rows < 900].mean()


LOSSES = [winner_takes_all, lambda w, fix: min(errors(-w, fix).sum(), errors(w, fix).sum()), small_losses, attack]
LOSSES += [weights_from_an_empty_mean, capped_softplus, best_permutation, rows_with_an_empty_mean]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("has_closure", [True, False])
def test_each_step_is_skipped_or_is_the_fix_by_hand(loss, has_closure):
    model = Weights([1.5, 1.0])
    expected = plain_gradient(model, lambda: loss(model.w, True))
    step = stepper(model, has_closure)
    for _ in range(4):
        if (gradient := step(lambda: loss(model.w, False))) is not None:
            torch.testing.assert_close(gradient, expected)


def test_an_overflow_under_a_cap_is_repaired_in_a_wider_type():
    model = Weights([1.5, 1.0])
    assert Guarded(model).step(lambda: capped_softplus(model.w, False)).incident.culprits[0].rule == "wider"


HIDDEN_OVERFLOWS = {
    "nan_to_num": lambda z: (z.exp() / z.exp().sum()).nan_to_num(),
    "equal to infinity": lambda z: (e := (z * torch.tensor([1, 0.1]).to(z)).exp()).masked_fill(e == INF, 1).log(),
    "below infinity": lambda z: torch.where((e := z.exp().log()) < INF, e, 0),
    "a cap": lambda z: (z.exp() / 1000 / 1000).clamp(max=20),
}


@pytest.mark.parametrize("hide", HIDDEN_OVERFLOWS.values(), ids=HIDDEN_OVERFLOWS)
def test_an_overflow_in_half_precision_is_not_taken_for_something_to_discard(hide):
    model, twin = Weights([13.0, 12.5]).half(), Weights([13.0, 12.5]).double()
    expected, guarded = plain_gradient(twin, lambda: hide(twin.w)[0]), Guarded(model)
    for _ in range(2):
        gradient = guarded.step(lambda: hide(model.w)[0]).gradient
        torch.testing.assert_close(gradient.double(), expected, rtol=1e-2, atol=0)


def test_a_choice_that_only_feeds_a_metric_prevents_no_repair():
    model = Weights([1.5, 1.0])

    def loss():
        model.accuracy = (((model.w - LABELS).abs() * KNOWN) < 0.5).float().mean()
        return errors(model.w, False).sum()

    expected = plain_gradient(model, lambda: errors(model.w, True).sum())
    torch.testing.assert_close(Guarded(model).step(loss).gradient, expected)


def test_a_later_attack_whose_nan_a_sign_removes_is_left_alone():
    model = Weights([1.0, 1.0])
    guarded = Guarded(model)

    def norm(x):
        return x.square().sum(-1).sqrt()

    def loss():
        x = torch.zeros(2, requires_grad=True)
        (slope,) = torch.autograd.grad(norm(model.w * x) + x.sum(), x)
        return (model.w * (1 + slope.sign())).sum()

    assert guarded.step(lambda: norm(model.w * torch.zeros(2))).incident.action == "repaired"
    assert guarded.step(loss).gradient.equal(plain_gradient(model, loss))


def order_of(errors: torch.Tensor):
    return errors.argsort(1)


@cache
def scripted_order():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(order_of)


X = torch.linspace(0.5, 2, 12).view(4, 3)
RULES_FOR_OUTLIERS = {
    "a median": lambda e: e <= 3 * e.median(),
    "a row's mean": lambda e: e <= 2 * e.mean(1, keepdim=True),
    "a cap that ignores NaN": lambda e: torch.fmin(e.nan_to_num(), e.mean()) < 9,
    "a number of classes": lambda e: torch.tensor(e.unique().numel() > 3),
    "a z-score": lambda e: ((e - e.mean()) / e.std()).abs() < 3,
    "a softmax": lambda e: e.softmax(1) < 0.99,
    "a number": lambda e: e < 2 * e.mean().item(),
    "a percentile": lambda e: e - float(np.percentile(e.numpy(), 99)) < 0,
    "a tensor from NumPy": lambda e: torch.from_numpy(e.numpy() - e.numpy().mean()) < 9,
    "a column's sum": lambda e: e.sum(0) > 0,
    "a branch": lambda e: torch.tensor(True) if e.sum() > 0 else e < 1,
    "a branch on an item": lambda e: torch.tensor(True) if 2 * e.max().item() > 0 else e < 1,
    "a branch on a float": lambda e: torch.tensor(True) if float(e.mean()) > 0 else e < 1,
    "a branch on a root": lambda e: torch.tensor(True) if math.sqrt(e.mean().item()) > 0 else e < 1,
    "a branch on a mean of items": lambda e: torch.tensor(True) if np.mean([e.sum().item(), 1]) > 0 else e < 1,
    "an order of items": lambda e: torch.from_numpy(np.argsort([each.item() for each in e[0]]) < 2),
    "a branch on a verdict": lambda e: torch.tensor(True) if (e.mean() > 0).item() else e < 1,
    "an order from NumPy": lambda e: torch.from_numpy(e.numpy().argsort(1) < 2),
    "an order from a list": lambda e: torch.tensor([[each == max(row) for each in row] for row in e.tolist()]),
    "a class": lambda e: e.mean(1, keepdim=True).long().clamp(0, 7) > 0,
    "a bin": lambda e: torch.searchsorted(torch.tensor([0.0, 9.0]), e.mean(1, keepdim=True)) < 2,
    "a count": lambda e: e.sum(1, keepdim=True).count_nonzero() > 0,
    "a histogram": lambda e: e.histc(2, 0, 99).sum() > 11,
    "a size": lambda e: torch.tensor(len(e.sum(1).nonzero()) > 3),
    "the size of a selection": lambda e: torch.tensor(len(e[e.sum(1) < 99]) > 2),
    "TorchScript": lambda e: scripted_order()(e) < 2,
    "presence": lambda e: e.sum(1, keepdim=True) != 0,
    "the worst": lambda e: torch.zeros(4, 3, dtype=torch.bool).scatter(1, e.argmax(1, keepdim=True), True),
}


@pytest.mark.parametrize("rule", RULES_FOR_OUTLIERS.values(), ids=RULES_FOR_OUTLIERS)
@pytest.mark.parametrize("has_closure", [True, False])
def test_a_missing_label_that_decides_about_other_elements_is_never_repaired(rule, has_closure):
    assert_never_repaired(rule, has_closure, NAN)


def assert_never_repaired(rule, has_closure, missing):
    """Neither at first, nor by the swap that the same lines have earned before the rule was turned on."""
    model, labels = Weights([1.5, 1.0, 0.5]), torch.zeros(4, 3)
    labels[0, 0] = missing

    def loss(rule):
        error = (model.w * X - labels).square()
        return torch.where(labels.isfinite() & rule(error.detach()), error, 0).sum()

    step = stepper(model, has_closure)
    assert all(step(lambda: loss(rule)) is None for _ in range(4))
    assert [step(lambda: loss(torch.isfinite)) for _ in range(4)][-1] is not None
    assert all(step(lambda: loss(rule)) is None for _ in range(3))


@pytest.mark.parametrize("healthy_steps", [0, 1, PATIENCE], ids=["alert", "glancing", "idle"])
def test_a_swap_refuses_the_step_that_a_first_incident_would(healthy_steps):
    model = Weights([1.5, 1.0, 0.5])
    guarded, labels, known = Guarded(model), torch.zeros(4, 3), torch.ones(4, 3)

    def loss():
        rows = ((model.w * X - labels).square() * known).mean(1)
        return torch.where(rows < 50, rows, 0).sum()

    labels[0] = NAN
    assert guarded.step(loss).gradient is not None
    assert guarded.step(loss).gradient is not None
    labels[0] = 0
    for _ in range(healthy_steps):
        guarded.step(loss)
    labels[:3, 0], known[:3, 0] = NAN, 0
    assert guarded.step(loss).gradient is None


def test_a_swap_leaves_an_overflow_under_a_cap_to_a_wider_type():
    model = Weights([1.5, 1.0])
    guarded = Guarded(model)

    def loss(keep, slopes):
        z = torch.log(1 + (model.w * slopes).exp())
        return torch.where(torch.tensor(keep), z, 0).clamp(max=1000).mean()

    assert guarded.step(lambda: loss([True, False], torch.tensor([5.0, 100]))).incident.culprits[0].rule == "discarded"
    expected = plain_gradient(model, lambda: capped_softplus(model.w, True))
    torch.testing.assert_close(guarded.step(lambda: loss([True, True], torch.tensor([0.5, 100]))).gradient, expected)


def test_an_overflow_that_a_quotient_brings_back_under_a_cap_is_not_discarded():
    model = Weights([82.0, 90.0])
    guarded = Guarded(model)

    def loss(shift):
        return (model.w[1].exp() / (model.w[0] - shift).exp()).clamp(max=1e8).log()

    assert guarded.step(lambda: loss(82)).gradient.tolist() == [0, 0]
    for each in (guarded, Guarded(model)):
        torch.testing.assert_close(each.step(lambda: loss(0)).gradient, torch.tensor([-1.0, 1.0]))


def test_a_threshold_on_the_data_and_a_metric_cost_no_replay():
    model = Weights([1.5, 1.0])
    guarded = Guarded(model)

    def loss(labels):
        error = (model.w - labels / 2).square()
        model.accuracy = (error < 1.25).float().mean()
        return torch.where(labels / 2 > 0, error, 0).clamp(max=9).sum()

    expected = plain_gradient(model, lambda: loss(LABELS.nan_to_num()))
    steps = [guarded.step(lambda: loss(LABELS)) for _ in range(3)]
    assert [each.forwards for each in steps[1:]] == [1, 1]
    torch.testing.assert_close([each.gradient for each in steps], [expected] * 3)


CONTESTS = {
    "the worst": lambda e: torch.zeros(4, 3, dtype=torch.bool).scatter(1, e.argmax(1, keepdim=True), True),
    "the hardest": lambda e: torch.zeros(4, 3, dtype=torch.bool).scatter(1, e.topk(2).indices, True),
    "the least of the negated": lambda e: torch.zeros(4, 3, dtype=torch.bool).scatter(1, (-e).argmin(1, True), True),
    "a quantile": lambda e: e <= e.quantile(0.6),
    "an order": lambda e: e.argsort(1) < 2,
    "an order from NumPy": lambda e: torch.from_numpy(e.numpy().argsort(1) < 2),
    "a cap in Python": lambda e: e < min(5.0, float(e.mean())),
    "a bin's count": lambda e: torch.bincount((bins := torch.bucketize(e, torch.ones(1))).flatten())[bins] > 2,
}


@pytest.mark.parametrize("rule", CONTESTS.values(), ids=CONTESTS)
@pytest.mark.parametrize(("has_closure", "missing"), [(True, INF), (False, INF), (False, NAN)])
def test_nor_may_an_infinite_label_win_a_contest_or_fill_a_bin(rule, has_closure, missing):
    assert_never_repaired(rule, has_closure, missing)


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("middle", [torch.nanmedian, partial(torch.nanquantile, q=0.4)], ids=["median", "quantile"])
def test_a_median_that_leaves_out_nan_still_ranks_an_infinity(middle, has_closure):
    model, known = Weights([1.5] * 7), torch.tensor([1.0, 2, 3, 4])
    with_infinities, with_nans = (torch.cat([known, torch.full((3,), missing)]) for missing in (INF, NAN))

    def loss(labels):
        return (model.w.mean() - labels / middle(labels)).square()[:4].mean()

    expected = plain_gradient(model, lambda: (model.w.mean() - known / middle(known)).square().mean())
    step = stepper(model, has_closure)
    assert [step(lambda: loss(with_infinities)) for _ in range(3)] == [None] * 3
    torch.testing.assert_close([step(lambda: loss(with_nans)) for _ in range(4)][-1], expected)
    assert step(lambda: loss(with_infinities)) is None


def balanced_by_class(w, labels, count):
    known = labels.isfinite()
    classes = labels.long().clamp(0, 2)
    return torch.where(known, (w * X - labels).square() / count(classes, known).clamp(min=1)[classes], 0).sum()


CLASSES = torch.tensor([[NAN, 0, 1], [2, 0, 1], [1, 1, 0], [2, 1, 0]])
COUNTS = {
    "bincount": lambda classes, _: classes.flatten().bincount(minlength=3),
    "one_hot": lambda classes, _: torch.nn.functional.one_hot(classes, 3).sum((0, 1)),
    "a comparison": lambda classes, _: torch.stack([(classes == each).float().sum() for each in range(3)]),
    "index_add": lambda classes, _: torch.zeros(3).index_add_(0, classes.flatten(), torch.ones(12)),
    "NumPy": lambda classes, _: torch.from_numpy(np.bincount(classes.numpy().ravel())),
}
MASKED_COUNTS = {
    "a selection": lambda classes, known: classes[known].bincount(minlength=3),
    "a product": lambda classes, known: (torch.nn.functional.one_hot(classes, 3) * known[..., None]).sum((0, 1)),
    "a cap first": lambda classes, known: torch.min(classes, torch.full_like(classes, 2))[known].bincount(minlength=3),
    "a fill": lambda classes, known: classes.clone().masked_fill_(~known, 3).flatten().bincount(),
}


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize(("count", "masked_count"), [*zip(COUNTS.values(), cycle(MASKED_COUNTS.values()))], ids=COUNTS)
def test_a_class_that_a_cast_makes_of_a_missing_label_must_be_masked_before_a_count(count, masked_count, has_closure):
    model = Weights([1.5, 1.0, 0.5])
    known, labels = CLASSES.isfinite(), CLASSES.nan_to_num()
    sizes = torch.tensor([4, 5, 2])[labels.long()]
    expected = plain_gradient(model, lambda: ((model.w * X - labels).square() / sizes)[known].sum())
    step = stepper(model, has_closure)

    def steps(count):
        return [step(lambda: balanced_by_class(model.w, CLASSES, count)) for _ in range(4)]

    assert steps(count) == [None] * 4
    torch.testing.assert_close(steps(masked_count)[-1], expected)
    assert steps(count) == [None] * 4


WINNERS = {"argmax": lambda y: y.argmax(1), "min": lambda y: (-y).min(1)[1], "topk": lambda y: y.topk(1)[1][:, 0]}


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("winner", WINNERS.values(), ids=WINNERS)
def test_so_must_the_winner_among_a_row_of_missing_labels(winner, has_closure):
    model, soft = Weights([1.5, 1.0, 0.5]), torch.tensor([[NAN] * 3, [0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0, 1, 0]])
    known = soft[:, 0].isfinite()

    def loss(counted, labels=soft):
        classes = winner(labels)
        sizes = classes[counted].bincount(minlength=3).clamp(min=1)
        return ((model.w * X - labels).square().sum(1) / sizes[classes])[known].sum()

    expected, step = plain_gradient(model, lambda: loss(known, soft.nan_to_num())), stepper(model, has_closure)
    assert [step(lambda: loss(slice(4))) for _ in range(4)] == [None] * 4
    torch.testing.assert_close([step(lambda: loss(known)) for _ in range(4)][-1], expected)
    assert [step(lambda: loss(slice(4))) for _ in range(4)] == [None] * 4


@pytest.mark.filterwarnings("ignore:.*exactly zero gradient")
@pytest.mark.parametrize("has_closure", [True, False])
def test_a_mask_that_loses_its_contest_prevents_no_repair(has_closure):
    model = Weights([1.5, 1.0])

    def loss(labels):
        error = (model.w - labels).square()
        worst = error.detach().masked_fill(LABELS.isnan(), -INF).topk(1).indices
        return error.gather(1, worst).sum()

    step, expected = stepper(model, has_closure), plain_gradient(model, lambda: loss(LABELS.nan_to_num()))
    torch.testing.assert_close([step(lambda: loss(LABELS)) for _ in range(5)][-2:], [expected] * 2)


def test_a_plain_loop_follows_labels_that_go_to_numpy_before_any_op_has_met_them():
    model = Weights([1.5, 1.0])

    def loss():
        row = np.argmax(LABELS.numpy().sum(1))
        return torch.where(KNOWN[row] > 0, (model.w - LABELS[row]).square(), 0).sum()

    step = stepper(model, has_closure=False)
    assert [step(loss) for _ in range(6)] == [None] * 6


@pytest.mark.parametrize("floor", [-100, -1000])
def test_a_floor_under_an_underflowed_logarithm_gives_the_true_gradient(floor):
    def loss(w, zero):
        return (w.softmax(0) * zero).log().clamp(min=floor)[0]

    model, twin = Weights([1.0, 2.0]), Weights([-60.0, 60.0]).double()
    guarded = Guarded(model)
    assert guarded.step(lambda: loss(model.w, torch.tensor([0.0, 1.0]))).incident.action == "repaired"
    model.w.data.copy_(twin.w)
    for each in (guarded, Guarded(model)):
        found = each.step(lambda: loss(model.w, torch.ones(2))).gradient
        torch.testing.assert_close(found, plain_gradient(twin, lambda: loss(twin.w, 1)).float())


SCALES = [torch.max, torch.mean, lambda depth: depth.max().item(), lambda depth: depth.sum(1, keepdim=True)]


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("has_closure", [True, False])
def test_an_infinite_label_that_rescales_the_others_is_never_repaired(scale, has_closure):
    model, depth = Weights([1.5, 1.0, 0.5]), X.clone()
    depth[0, 0] = INF

    def loss(scale):
        prediction = model.w * X
        return torch.where(depth.isfinite(), (prediction - depth / scale(depth)).square(), 0).sum()

    step = stepper(model, has_closure)
    assert all(step(lambda: loss(scale)) is None for _ in range(3))
    assert [step(lambda: loss(lambda _: 2)) for _ in range(4)][-1] is not None
    assert all(step(lambda: loss(scale)) is None for _ in range(3))


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("learns_the_distance", [True, False])
@pytest.mark.parametrize("is_near", [lambda d: d < 1.5, lambda d: d.round() == 0, lambda d: d.long() == 0])
def test_a_nan_that_the_step_has_made_may_not_decide_about_its_own_element(is_near, learns_the_distance, has_closure):
    model = Weights([1.0, 1.0])

    def loss():
        point = model.w if learns_the_distance else model.w.detach()
        distance = (point * torch.tensor([1.0, 0.0]) - torch.tensor([0.9, 1e-7])).sqrt()  # the second is truly 0
        return (model.w * (-distance).exp() * is_near(distance)).sum()

    step = stepper(model, has_closure)
    assert [step(loss) for _ in range(4)] == [None] * 4
