"""Nor may a NaN that Python has read choose a loss, a sample or a rate."""

import math
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from harness import NAN, Weights, plain_gradient, stepper

from gradguard import GuardedOptimizer

LABELS = torch.tensor([[NAN, 3.0], [1.0, 2.0]])
KNOWN = LABELS.isfinite().float()


def errors(w, fix):
    return (w - (LABELS.nan_to_num() if fix else LABELS)).square() * KNOWN


@pytest.mark.parametrize("has_closure", [True, False])
def test_nans_that_are_only_logged_prevent_no_repair(has_closure):
    model, log = Weights([1.5, 1.0]), []

    def loss():
        error = (model.w - LABELS).square()
        value = torch.where(LABELS > 0, error, 0).sum()
        log.append((f"{100 * error.mean().item():.1f}", error.detach().numpy()))
        return value / 2

    step = stepper(model, has_closure)
    gradients = [step(loss) for _ in range(6)]
    torch.testing.assert_close(gradients[-3:], [plain_gradient(model, lambda: errors(model.w, True).sum() / 2)] * 3)


class Balancer:
    def see(self, value):
        self.last = value

    log = see

    def weight(self):
        return 0.5 if self.last > 0.1 else 1.0


def by_a_helper(first, second, score):
    return first if score > 0.1 else second


def by_an_object(error, first, second):
    balancer = Balancer()
    balancer.see(error.mean().item())
    return first * Balancer.weight(balancer)


def by_state(error, first, second, balancer=Balancer()):  # noqa: B008
    (lambda: balancer.see(error.mean().item()))()
    return first + second if balancer.weight() < 1 else first * 1.0


def by_an_own_log(error, first, second, balancer=Balancer()):  # noqa: B008
    balancer.log(error.mean().item())
    return first + second if balancer.weight() < 1 else first * 1.0


AFTER_THE_LOSS = {
    "by a size": lambda error, first, second: first / len(error.sum(1).nonzero()),
    "by a count": lambda error, first, second: first / (error.sum(1) < 99).sum().item(),
    "by an own log": by_an_own_log,
    "picks by a tensor": lambda error, first, second: [first, second][torch.tensor([error.sum(), first]).argmin()],
    "scales": lambda error, first, second: first * (0.5 if error.numpy().mean() > 0.1 else 1.0),
    "picks": lambda error, first, second: first if error.mean().tolist() > 0.1 else second,
    "picks by index": lambda error, first, second: [first, second][np.argmax(error.numpy()) % 2],
    "picks by a helper": lambda error, first, second: by_a_helper(first, second, error.mean().item()),
    "by an object": by_an_object,
    "by state": by_state,
    "with no source": eval("lambda error, first, second: first if error.mean().item() > 0.1 else second"),
}


@pytest.mark.parametrize("choose", AFTER_THE_LOSS.values(), ids=AFTER_THE_LOSS)
@pytest.mark.parametrize("has_closure", [True, False])
def test_a_nan_in_python_that_chooses_among_finished_losses_is_never_repaired(choose, has_closure):
    model = Weights([1.5, 1.0])

    def loss(choose):
        error = (model.w - LABELS).square()
        known = torch.where(LABELS > 0, error, 0)
        return choose(error.detach(), known.sum(), known.mean())

    step = stepper(model, has_closure)
    assert all(step(lambda: loss(choose)) is None for _ in range(3))
    assert [step(lambda: loss(lambda _, first, second: first)) for _ in range(4)][-1] is not None
    assert all(step(lambda: loss(choose)) is None for _ in range(3))


@pytest.mark.filterwarnings("ignore:.*exactly zero gradient")
def test_a_plain_loop_that_mends_gives_a_healthy_step_its_own_nan_as_a_plain_float():
    model, read = Weights([1.5, 1.0]), []

    def loss(is_faulty):
        main, auxiliary = (errors(model.w, fix).sum() for fix in (not is_faulty, False))
        if is_faulty:
            return main
        read.append(auxiliary.item())
        return main / np.nanmean([main.item(), read[-1]])

    expected, step = plain_gradient(model, lambda: loss(False)), stepper(model, has_closure=False)
    assert [step(lambda: loss(True)) for _ in range(3)][-1] is not None
    assert step(lambda: loss(False)).equal(expected)
    assert type(read[-1]) is float and math.isnan(read[-1])


@pytest.mark.parametrize("has_closure", [True, False])
def test_an_attack_on_a_frozen_model_never_leaves_a_sample_unperturbed(has_closure):
    model, x, y = torch.nn.Linear(4, 3), torch.randn(6, 4), torch.randn(6, 3)
    y[2, 0] = torch.nan

    def adversarial(labels):
        def loss_at(points):
            return torch.where(~y.isnan(), (model(points) - labels) ** 2, 0).mean()

        delta = torch.zeros_like(x, requires_grad=True)
        model.requires_grad_(False)
        loss_at(x + delta).backward()
        model.requires_grad_(True)
        return loss_at(x + 0.3 * delta.grad.sign())

    expected, step = plain_gradient(model, lambda: adversarial(y.nan_to_num())), stepper(model, has_closure)
    for gradient in [step(lambda: adversarial(y)) for _ in range(5)]:
        assert gradient is None or torch.allclose(gradient, expected)


def without_gradients(mode, choose):
    def weights_of(errors):
        with mode():
            chosen = choose(errors())
        return torch.as_tensor(chosen).clone().float()

    return weights_of


SCORINGS = {
    "the smallest": without_gradients(torch.no_grad, lambda e: torch.zeros(6).index_fill(0, (-e).topk(3)[1], 1)),
    "through NumPy": without_gradients(torch.no_grad, lambda e: e.numpy().argsort().argsort() > 2),
    "through a list": without_gradients(torch.no_grad, lambda e: 1 + (sum(e.tolist()) < 50)),
    "through a float": without_gradients(torch.no_grad, lambda e: 1 + (float(e.mean()) < 50)),
    "through item": without_gradients(torch.no_grad, lambda e: 1 + (e.mean().item() < 50)),
    "in inference mode": without_gradients(torch.inference_mode, lambda e: e < 50),
}


@pytest.mark.filterwarnings("ignore:.*exactly zero gradient")
@pytest.mark.parametrize("passes", ["chosen", "chosen, all", "all, chosen"])
@pytest.mark.parametrize("scoring", SCORINGS.values(), ids=SCORINGS)
def test_a_plain_loop_mends_no_step_whose_samples_a_nan_has_chosen(scoring, passes):
    model, x, y = torch.nn.Linear(4, 3), torch.randn(6, 4), torch.rand(6, 3)
    y[2, 0] = torch.nan

    def run(labels, is_warming_up):
        def errors():
            return ((model(x) - labels) ** 2 * y.isfinite().float()).mean(1)

        weights = 1 if is_warming_up else scoring(errors)
        for each in passes.split(", "):
            (errors() * (weights if each == "chosen" else 1)).mean().backward()

    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model)
    for index in range(7):  # the swap comes from the steps that choose nothing
        model.zero_grad()
        run(y, index < 4)
        optimizer.step()
        if not optimizer.skipped:
            found = model.weight.grad
            model.zero_grad()
            with torch._C.DisableTorchFunction():  # the guard is not to hear this
                run(y.nan_to_num(), index < 4)
            torch.testing.assert_close(found, model.weight.grad)
    assert "repaired" in [each.action for each in optimizer.incidents]


@pytest.mark.filterwarnings("ignore:.*exactly zero gradient")
@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("read", [torch.Tensor.detach, torch.Tensor.item])
def test_no_step_is_mended_whose_last_backward_pass_a_nan_has_left_out(read, has_closure):
    model, x, y = torch.nn.Linear(4, 3), torch.randn(2, 6, 4), torch.rand(6, 3)
    y[2, 0] = torch.nan

    def run(labels, filters):
        model.zero_grad()
        for index, points in enumerate(x):
            loss = ((model(points) - labels) ** 2 * y.isfinite().float()).mean()
            if not (index and filters) or read(loss) < 100:
                loss.backward()

    run(y.nan_to_num(), True)
    expected, optimizer = model.weight.grad, GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model)
    for index in range(7):  # the swap comes from the steps that filter nothing
        step = partial(run, y, index >= 4)
        optimizer.step(step) if has_closure else (step(), optimizer.step())
        assert optimizer.skipped or torch.allclose(model.weight.grad, expected)
    assert "repaired" in [each.action for each in optimizer.incidents]


def by_torch(errors):
    return errors.argsort()[:4]


def by_numpy(errors):
    return np.argsort(errors.detach().numpy())[:4]


@pytest.mark.filterwarnings("ignore:.*exactly zero gradient")
@pytest.mark.parametrize(("rank", "builds_ahead"), [(by_torch, False), (by_torch, True), (by_numpy, True)])
def test_a_choice_that_serves_two_steps_of_a_plain_loop_is_refused_in_both(rank, builds_ahead):
    model, x, y = Weights([1.0, 2.0]), torch.randn(6, 2), torch.rand(6, 2)
    y[2, 0] = torch.nan
    step = stepper(model, has_closure=False)

    def errors():
        return torch.where(y.isfinite(), (model.w + x - y) ** 2, 0).sum(1)

    def two_steps(rows):
        if builds_ahead:
            losses = [errors()[rows].mean() for _ in range(2)]
            return [step(losses.pop) for _ in range(2)]
        return [step(lambda: errors()[rows].mean()) for _ in range(2)]

    assert [two_steps(slice(4)) for _ in range(3)][-1][-1] is not None
    for _ in range(2):
        assert two_steps(rank(((model.w + x - y) ** 2 * y.isfinite()).sum(1))) == [None, None]
    worst = x[errors().detach().mul(y[:, 0]).argmax()]  # a look at it does not taint the data set
    assert worst.shape == (2,)
    assert None not in [two_steps(slice(4)) for _ in range(2)][-1]


@pytest.mark.parametrize("kind", ["by hand", "plateau", "schedule"])
def test_a_rate_that_the_failed_pass_has_set_by_its_loss_is_not_stepped_with(kind):
    model = Weights([1.5, 1.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def closure(kind):
        optimizer.zero_grad()
        (loss := errors(model.w, False).sum()).backward()
        if kind == "by hand":
            optimizer.param_groups[0]["lr"] = 0.01 if loss.item() > 0.1 else 0.1
        elif kind == "plateau":
            plateau.step(loss.item())
        elif kind == "schedule":
            schedule.step()
        return loss

    with warnings.catch_warnings(action="ignore"):  # of the order of the two steps
        optimizer.step(partial(closure, kind))
    assert optimizer.skipped == (kind != "schedule")
    assert kind != "schedule" or optimizer.param_groups[0]["lr"] == 0.05
