"""Steps that test their own loss, and then raise, or return a constant or nothing."""

import logging
import math
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import lightning as L
import pytest
import torch
from harness import INF, NAN, Weights, fit
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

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
    passes = []
    note = passes.append  # the list is then not rewound, and is reached with no call of a library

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


def count_lines(path):
    return len(Path(path).read_text().splitlines())


@pytest.fixture(params=["print", "file", "logger", "library", "iterator", "loader", "tensorboard"])
def side_effect(request, capsys, caplog):
    """A function with an effect that no replay can take back, and one that tells how often it had it."""
    items, batches, counter = count(), iter(DataLoader(range(9))), Mock()
    with open("notes", "w", buffering=1) as file, SummaryWriter("events") as writer:
        writer.file_writer.add_summary = counter
        yield {
            "print": (lambda: print("once"), lambda: capsys.readouterr().out.count("once")),
            "file": (lambda: file.write("once\n"), lambda: count_lines("notes")),
            "logger": (lambda: logging.getLogger("own").warning("once"), lambda: caplog.messages.count("once")),
            "library": (lambda: counter(), lambda: counter.call_count),
            "iterator": (lambda: next(items), lambda: next(items)),
            "loader": (lambda: batches.__next__(), lambda: next(batches).item()),
            "tensorboard": (lambda: writer.add_scalar("once", 1), lambda: counter.call_count),
        }[request.param]


def test_asking_why_a_healthy_step_gave_nothing_repeats_no_side_effect(side_effect):
    act, times = side_effect

    def forward(w, x):
        loss = (w * x).sum()
        with suppress(Exception):
            act()
        return None if loss.isnan() or x[0] == 1 else loss

    step, optimizer, _ = stepper(forward)
    step(GOOD)
    assert (times(), optimizer.incidents, sys.getprofile()) == (1, (), None)


@pytest.mark.parametrize("then", [lambda: None, refuse])
def test_a_step_that_warns_as_it_gives_up_is_diagnosed_and_warns_once(then, caplog):
    def warn():
        logging.getLogger("own").warning("a NaN")
        return then()

    guard = GradGuard()
    with suppress(Refusal):
        fit(Checks(warn), [GOOD, BAD], guard)
    assert (guard.incidents[0].culprits[0].op, caplog.messages.count("a NaN")) == ("log", 1)
