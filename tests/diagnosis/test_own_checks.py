"""Steps that test their own loss, and then raise, or return a constant or nothing."""

import math

import lightning as L
import pytest
import torch
from harness import INF, NAN, Weights, fit, recorder

from gradguard import GradGuard, GuardedOptimizer, TrainingHalted

pytestmark = pytest.mark.filterwarnings("ignore:.*returned `None`")
GOOD, BAD = torch.tensor([1.0, 2.0]), torch.tensor([-1.0, 2.0])


class Refusal(Exception):
    pass


def refuse():
    raise Refusal("the loss is NaN")


class Checks(L.LightningModule):
    def __init__(self, then):
        super().__init__()
        self.w, self.then = torch.nn.Parameter(torch.ones(2)), then

    def training_step(self, x):
        loss = (self.w * x.log() * torch.rand(2)).sum()
        return self.then() if loss.isnan() else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Manual(Checks):
    def __init__(self, then):
        super().__init__(then)
        self.automatic_optimization = False

    def training_step(self, x):
        if (loss := super().training_step(x)) is not None:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()


def constant():
    return torch.tensor(1e9, requires_grad=True)


@pytest.mark.parametrize(
    ("cls", "then", "accumulate", "at"),
    [(Checks, then, *window) for then in (constant, lambda: None) for window in [(1, 2), (2, 2), (2, 3)]]
    + [(Manual, lambda: None, 1, 2)],
)
def test_a_constant_or_nothing_is_diagnosed_and_changes_nothing(cls, then, accumulate, at):
    def weights(*guard):
        torch.manual_seed(0)
        made = [BAD if index == at else GOOD for index in range(6)]
        return fit(cls(then), made, *guard, accumulate_grad_batches=accumulate).lightning_module.w

    guard = GradGuard()
    assert weights(guard).equal(weights())
    (incident,) = guard.incidents
    assert (incident.action, incident.cause, incident.culprits[0].op) == ("observed", "singularity", "log")


@pytest.mark.parametrize(
    ("cls", "then", "error"),
    [(Checks, refuse, Refusal), (Manual, refuse, Refusal), (Checks, lambda: torch.tensor(1e9), RuntimeError)],
)
def test_an_exception_passes_with_the_diagnosis_as_a_note(cls, then, error):
    with pytest.raises(error) as raised:
        fit(cls(then), [GOOD, BAD], GradGuard())
    (note,) = raised.value.__notes__
    assert "x.log()" in note
    assert "let the exception through" in note


def test_strict_halts():
    with pytest.raises(TrainingHalted, match=r"x\.log\(\)"):
        fit(Checks(constant), [GOOD, BAD], GradGuard("strict"))


def stepper(forward):
    model = Weights([1.0, 1.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model)
    passes, note = recorder()

    def step(x):
        def closure():
            note(None)
            optimizer.zero_grad()
            if (loss := forward(model.w, x)) is not None:
                loss.backward()
            return loss

        optimizer.step(closure)

    return step, optimizer, passes


TESTS = {
    "on the host": lambda y: math.isnan(y.sum().item()),
    "against itself": lambda y: (total := y.sum()) != total,
    "of the outputs": lambda y: not torch.isfinite(y).all(),
}


@pytest.mark.parametrize("finds", TESTS.values(), ids=TESTS)
def test_any_spelling_of_the_test(finds):
    step, optimizer, _ = stepper(lambda w, x: None if finds(w * x.log()) else w.sum())
    step(BAD)
    assert optimizer.incidents[0].culprits[0].op == "log"


def masked(w, x):
    labels = x * torch.tensor([NAN, 1])
    if labels.isnan().any():
        labels = labels.nan_to_num()
    (w * labels).masked_fill(x > 1, -INF).softmax(0).sum()


def test_non_finite_values_that_were_dealt_with_are_not_blamed():
    step, optimizer, _ = stepper(lambda w, x: masked(w, x) or refuse())
    with pytest.raises(Refusal) as raised:
        step(GOOD)
    assert (getattr(raised.value, "__notes__", None), optimizer.incidents) == (None, ())


def test_a_step_with_reasons_of_its_own_is_rarely_replayed_and_bad_input_is_still_found():
    step, optimizer, passes = stepper(lambda w, x: None if (w * x).sum().isnan() or x[0] == 1 else w.sum())
    for _ in range(100):
        step(GOOD)
    assert (len(passes), optimizer.incidents) == (100 + 7, ())
    step(GOOD * NAN)
    assert [each.cause for each in optimizer.incidents] == ["input"]


def test_a_zero_gradient_costs_no_replay():
    step, _, passes = stepper(lambda w, x: (w - 5).relu().sum())
    step(GOOD)
    assert len(passes) == 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda w, x: None if (w * x).sum() > 0 else w.sum(),
        lambda w, x: None if x[0] == 1 or w.isnan().any() else w.sum(),
    ],
    ids=["with no test for NaN", "before the model runs"],
)
def test_a_healthy_step_that_returns_nothing_runs_once(forward):
    step, _, passes = stepper(forward)
    step(GOOD)
    assert len(passes) == 1


def test_a_replay_that_only_asks_why_prints_nothing(capsys):
    step, _, passes = stepper(lambda w, x: print("once") if (w * x).isfinite().all() else w.sum())
    step(GOOD)
    assert (len(passes), capsys.readouterr().out) == (2, "once\n")
