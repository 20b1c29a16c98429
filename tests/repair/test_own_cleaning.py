"""A swap that one caller of a line has earned does not change a step that cleans its own gradient."""

import math

import lightning as L
import pytest
import torch
from harness import NAN, fit, flat_gradient, loader
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from gradguard import GradGuard, GuardedOptimizer

GOOD, BAD = torch.tensor([[4.0, 1.0], [2.0, 3.0]]), torch.tensor([[NAN, 1.0], [2.0, 3.0]])
X = torch.tensor([[1.0, 2.0], [-1.0, 0.5]])

both_loops = pytest.mark.parametrize("has_closure", [True, False], ids=["closure", "plain"])


def by_index(output, labels):
    return (output - labels).square()[labels.isfinite()].mean()


def by_float_mask(output, labels):
    keep = labels.isfinite().float()
    return ((output - labels).square() * keep).sum() / keep.sum()


def by_hand(output, labels):
    return (output - labels.nan_to_num()).square()[labels.isfinite()].mean()


class Run:
    """Steps of `passes(model, ...)`, which leave the weights as they are."""

    def __init__(self, passes, has_closure):
        torch.manual_seed(0)
        self.model = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
        self.optimizer = GuardedOptimizer(torch.optim.SGD(self.model.parameters(), 0.0), self.model)
        self.passes, self.has_closure, self.calls = passes, has_closure, 0

    def step(self, *args):
        """The gradient, or None after a skip."""

        def closure():
            self.calls += 1
            self.optimizer.zero_grad()
            return self.passes(self.model, *args)

        self.optimizer.step(closure) if self.has_closure else (closure(), self.optimizer.step())
        return None if self.optimizer.skipped else flat_gradient(self.model)

    def earn_a_swap(self, *args):
        return [self.step(*args) for _ in range(3)][-1]


def unguarded(passes, *args):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    passes(model, *args)
    assert flat_gradient(model).isfinite().all()
    return flat_gradient(model)


def predict(model, head=1):
    return model[head](model[0](X))


def gradients_of(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


class Cleaned(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.nan_to_num()


def in_a_function(model, loss):
    loss(Cleaned.apply(predict(model))).backward()


def in_a_hook(hook):
    def side_task(model, loss):
        (output := predict(model)).register_hook(hook)
        loss(output).backward()

    return side_task


def afterwards(clean):
    def side_task(model, loss):
        loss(predict(model)).backward()
        clean(model)

    return side_task


def replace_nans(model):
    for gradient in gradients_of(model):
        gradient.data.nan_to_num_()


def overwrite_nans(model):
    for gradient in gradients_of(model):
        gradient[:] = torch.where(gradient.isfinite(), gradient, 0)


def drop_unless_finite(model):
    if not all(each.isfinite().all() for each in gradients_of(model)):
        model.zero_grad()


def drop_unless_small(model):
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e3).item()
    if not norm < 1e3:
        model.zero_grad()


def weighted_by_its_norm(model, loss):
    norm = torch.autograd.grad(loss(predict(model)), model[1].weight)[0].norm().item()
    (predict(model).sum() * (1 / norm if math.isfinite(norm) else 1.0)).backward()


SIDE_TASKS = {
    "a Function": in_a_function,
    "a built-in hook": in_a_hook(torch.nan_to_num),
    "a hook that compares": in_a_hook(lambda gradient: torch.where(gradient.abs() < 1e3, gradient, 0)),
    "nan_to_num_": afterwards(replace_nans),
    "where": afterwards(overwrite_nans),
    "isfinite": afterwards(drop_unless_finite),
    "a norm's threshold": afterwards(drop_unless_small),
    "autograd.grad": weighted_by_its_norm,
}


@both_loops
@pytest.mark.parametrize("error", [by_index, by_float_mask])
@pytest.mark.parametrize("name", SIDE_TASKS)
def test_a_side_task_that_cleans_the_same_weights(name, error, has_closure):
    def passes(model, labels, side_labels, error=error):
        SIDE_TASKS[name](model, lambda output: error(output, side_labels))
        (loss := error(predict(model), labels)).backward()
        return loss

    run = Run(passes, has_closure)
    run.step(GOOD, GOOD), run.step(BAD, BAD), run.step(BAD, BAD)  # both fail, but only one spoils the step
    torch.testing.assert_close(run.earn_a_swap(BAD, GOOD), unguarded(passes, BAD, GOOD, by_hand))
    for _ in range(2):
        assert run.step(GOOD, BAD).equal(unguarded(passes, GOOD, BAD))


@both_loops
def test_a_second_head_that_cleans_nothing_is_repaired_too(has_closure):
    def passes(model, *labels, error=by_index):
        (loss := sum(error(predict(model, head), each) for head, each in enumerate(labels, 1))).backward()
        return loss

    run = Run(passes, has_closure)
    run.earn_a_swap(BAD, GOOD)
    expected = unguarded(lambda model: passes(model, GOOD, BAD, error=by_hand))
    torch.testing.assert_close(run.step(GOOD, BAD), expected)


@both_loops
def test_cleaning_that_begins_later_costs_one_step(has_closure):
    def passes(model, cleans):
        (loss := by_index(predict(model), BAD)).backward()
        if cleans:
            replace_nans(model)
        return loss

    run = Run(passes, has_closure)
    assert run.earn_a_swap(False) is not None
    assert run.step(True) is None
    assert "tests_gradients" in run.optimizer.incidents[-1].reason_codes
    assert run.step(True).equal(unguarded(passes, True))
    assert run.earn_a_swap(False) is not None


@both_loops
def test_a_rare_side_task_costs_one_step_in_all(has_closure):
    def passes(model, is_the_side_task):
        if is_the_side_task:
            afterwards(replace_nans)(model, lambda output: by_index(output, BAD))
        else:
            by_index(predict(model), BAD).backward()
        return torch.zeros(())

    run = Run(passes, has_closure)
    run.earn_a_swap(False)
    assert run.step(True) is None
    assert run.earn_a_swap(False) is not None
    assert run.step(True).equal(unguarded(passes, True))


def warn_of_nans(model, _):
    for name, weight in model[:2].named_parameters():
        if weight.grad.isnan().any():
            print(name)


LOOKS = {
    "clipping": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1e3),
    "clamping": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1e3),
    "a norm": lambda model, log: log.add_scalar("norm", nn.utils.get_total_norm(gradients_of(model)).item()),
    "a histogram": lambda model, log: log.add_histogram("gradient", model[0].weight.grad),
    "a share of zeros": lambda model, log: log.add_scalar("zeros", (model[0].weight.grad == 0).float().mean()),
    "a warning": warn_of_nans,
}


@both_loops
@pytest.mark.parametrize("name", LOOKS)
def test_a_look_at_the_gradients_is_no_test(name, has_closure, tmp_path):
    def passes(model, log):
        (loss := by_index(predict(model), BAD)).backward()
        if log:
            LOOKS[name](model, log)
        return loss

    run = Run(passes, has_closure)
    expected, calls = run.earn_a_swap(None), run.calls
    with SummaryWriter(tmp_path) as log:
        assert run.step(log).equal(expected)
    assert run.calls == calls + 1


def test_clipping_by_hand_is_repaired_by_replay():
    def passes(model, error):
        (loss := error(predict(model), BAD)).backward()
        if not (norm := nn.utils.get_total_norm(gradients_of(model))) < 0.5:
            torch._foreach_mul_(gradients_of(model), 0.5 / norm)
        return loss

    run = Run(passes, has_closure=True)
    run.earn_a_swap(by_index)
    torch.testing.assert_close(run.step(by_index), unguarded(passes, by_hand))


@pytest.mark.parametrize("error", [by_index, by_float_mask])
def test_a_plain_loop_leaves_passes_that_no_step_follows(error):
    run = Run(lambda model: error(predict(model), BAD).backward(), has_closure=False)
    assert run.earn_a_swap() is not None
    run.model.zero_grad()
    (loss := error(predict(run.model), BAD)).backward()
    assert math.isnan(loss.item()) == (error is by_float_mask)
    assert flat_gradient(run.model).isnan().any()


class TwoHeads(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))

    def training_step(self, batch):
        return sum(by_float_mask(head(X), labels) for head, labels in zip(self.heads, batch, strict=True))

    def on_after_backward(self):
        replace_nans(self.heads[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_lightning_cleans_a_head_after_backward_and_after_a_resume(tmp_path):
    batches, plain, guarded = [(BAD, GOOD), (GOOD, BAD)], TwoHeads(), TwoHeads()
    fit(plain, batches, max_epochs=2)
    fit(guarded, batches, GradGuard()).save_checkpoint(path := tmp_path / "last.ckpt")
    resumed, guard = TwoHeads(), GradGuard()
    trainer = L.Trainer(callbacks=[guard], max_epochs=2, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(resumed, loader(batches), ckpt_path=path)
    assert resumed.heads[1].weight.equal(plain.heads[1].weight)
    assert resumed.heads[0].weight.isfinite().all()
    assert {each.action for each in guard.incidents} == {"repaired", "observed"}
