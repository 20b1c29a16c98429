"""Small ways to run a loss under the guard, and without it."""

import random
from dataclasses import dataclass
from unittest.mock import Mock

import lightning as L
import stand_in
import torch
from torch import nn
from torch.utils.data import DataLoader

from gradguard import GuardedOptimizer

NAN, INF = float("nan"), float("inf")


class Weights(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.w = nn.Parameter(torch.as_tensor(values).clone())


def reversed_by(factor, x):
    """`x` as it is, with its gradient scaled."""
    return x.detach() + (x - x.detach()) * factor


class ShuffledSums(torch.autograd.Function):
    """The identity. Its backward adds the same terms in another order each time, as atomic adds do."""

    shuffled = Mock(side_effect=random.Random(0).sample)  # or the guard would rewind it

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return sum(gradient * share for share in ShuffledSums.shuffled([0.05, 0.1, 0.15, 0.3, 0.4], 5))


def unseen(function):
    """The same function, but the guard can neither see nor rewind its state, as with a C extension's."""
    return Mock(side_effect=function)


def recorder():
    """A list, and a function that adds to it. Hand a step only the function, and the list hears every replay."""
    heard = []
    return heard, unseen(heard.append)


def flat_gradient(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def plain_gradient(model, loss):
    model.zero_grad()
    loss().backward()
    return flat_gradient(model)


@dataclass
class Outcome:
    gradient: torch.Tensor | None
    loss: torch.Tensor
    incident: object
    forwards: int


class Guarded:
    """Steps at learning rate 0, so that each step's gradient can be compared at the same weights."""

    def __init__(self, model, policy=None):
        self.model = model
        self.optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.0), model, policy)

    def step(self, loss):
        known = len(self.optimizer.incidents)
        forwards = Mock()  # a plain counter would be rewound for each replay

        def closure():
            forwards()
            self.optimizer.zero_grad()
            value = loss()
            value.backward()
            return value

        value = self.optimizer.step(closure)
        gradient = None if self.optimizer.skipped else flat_gradient(self.model)
        return Outcome(
            gradient, value.detach(), next(iter(self.optimizer.incidents[known:]), None), forwards.call_count
        )


def stepper(model, has_closure):
    """A function that takes a step on a loss, and returns its gradient, or None after a skip."""
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model)

    def step(loss):
        def closure():
            optimizer.zero_grad()
            (value := loss()).backward()
            return value

        optimizer.step(closure) if has_closure else (closure(), optimizer.step())
        return None if optimizer.skipped else flat_gradient(model)

    return step


def assert_repairs(model, loss, by_hand, fidelity="exact", needs_a_trace=False):
    """The first step is repaired and later ones mended, all to the gradient of the fix by hand.

    The later ones take no replay, unless only a trace can tell that a bad value has chosen nothing.
    """
    assert not plain_gradient(model, loss).isfinite().all(), "the case must be broken to begin with"
    expected, guarded = plain_gradient(model, by_hand), Guarded(model)
    first, second = guarded.step(loss), guarded.step(loss)
    guarded.step(lambda: sum(each.sum() for each in model.parameters()).real)
    after_a_pause = guarded.step(loss)
    assert (first.incident.action, first.incident.fidelity) == ("repaired", fidelity), first.incident.reason
    assert [(each.incident, each.forwards > 1) for each in (second, after_a_pause)] == [(None, needs_a_trace)] * 2
    for outcome in (first, second, after_a_pause):
        torch.testing.assert_close(outcome.gradient, expected, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(outcome.loss, by_hand().detach())
    return first.incident


def assert_skips(model, loss):
    outcome = Guarded(model).step(loss)
    assert outcome.incident.action == "skipped", outcome
    return outcome.incident


def fit(module, batches, *callbacks, validation=None, package=L, device=None, **options):
    defaults = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    if device is not None and device.type == stand_in.NAME:
        defaults |= stand_in.lightning_options()
    else:
        defaults |= {"accelerator": device.type, "devices": 1} if device else {"accelerator": "cpu"}
    trainer = package.Trainer(callbacks=list(callbacks), enable_model_summary=False, **defaults | options)
    trainer.fit(module, loader(batches), validation and loader(validation))
    return trainer


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=unchanged)


def unchanged(batch):
    return batch
