"""Steps on tables with bad rows, to compare with the batch filtered by hand."""

import copy

import torch
import torch.nn.functional as F
from harness import NAN, flat_gradient, plain_gradient
from torch import nn

from gradguard import GuardedOptimizer

PARTIAL = {"repair": {"accept": ["exact", "convention", "partial"]}, "reproducers": {"keep": 0}}


class Run:
    """Steps at learning rate 0, so that each gradient can be compared at the same weights."""

    def __init__(self, model, loss, policy=PARTIAL):
        self.model, self.loss = model, loss
        self.optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.0), model, policy)

    def step(self, batch):
        known = len(self.optimizer.incidents)

        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(self.model, batch)
            loss.backward()
            return loss

        self.optimizer.step(closure)
        return next(iter(self.optimizer.incidents[known:]), None)

    def assert_drops(self, batch, rows, by_hand, note=""):
        twin, state = copy.deepcopy(self.model), torch.get_rng_state()
        expected = plain_gradient(twin, lambda: self.loss(twin, by_hand))
        torch.set_rng_state(state)
        incident = self.step(batch)
        assert (incident.action, incident.fidelity) == ("repaired", "partial"), f"{note} {incident.reason}"
        assert incident.dropped_samples == tuple((0, row) for row in sorted(rows)), note
        torch.testing.assert_close(flat_gradient(self.model), expected, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(self.model.state_dict(), twin.state_dict())
        return incident


def table(rows=8, bad=(), value=NAN):
    batch = {"x": torch.randn(rows, 3), "y": torch.randn(rows)}
    batch["x"][list(bad), 1] = value
    return batch


def without(batch, rows):
    kept = [row for row in range(len(batch["x"])) if row not in rows]
    return {name: value[kept] for name, value in batch.items()}


def net(*middle):
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 1), nn.Flatten(0))


def regression(model, batch):
    return F.mse_loss(model(batch["x"]), batch["y"])
