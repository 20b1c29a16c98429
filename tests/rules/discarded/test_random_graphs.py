"""Every repair of a random expression graph must agree with one-sided finite differences of its loss in float64."""

import random
from collections import Counter

import pytest
import torch
from harness import INF, NAN, Guarded, Weights, plain_gradient

from gradguard.repair.mending.mending_pass import MendingPass

ROWS = 4

SINGULAR = [
    torch.sqrt,
    torch.log,
    torch.rsqrt,
    lambda x: 1 / x,
    lambda x: x.sin() / x,
    lambda x: x**0.7,
    lambda x: x.clone().sqrt_(),
    lambda x: torch.acos(1 - x / 50),
    lambda x: x.square().sum(1, keepdim=True).sqrt().expand_as(x),
    lambda x: x / x.sum(1, keepdim=True),
    lambda x: x.sqrt().square(),
    lambda x: (x / 1e4).sqrt() * 100,
]
SMOOTH = [
    torch.cos,
    torch.tanh,
    torch.square,
    torch.atan,
    torch.sinc,
    lambda x: (-x.square()).exp(),
    lambda x: x.softmax(1),
    lambda x: x.cumsum(1),
    lambda x: x.roll(1, 0),
    lambda x: x @ x.new_tensor([[0.5, 0.25, 0.0], [0.0, 1.0, 0.5], [0.25, 0.0, 1.0]]),
    lambda x: x.norm(dim=1, keepdim=True).square().expand_as(x),
]
BINARY = [torch.add, torch.mul, torch.sub, lambda a, b: a / (1 + b.square()), torch.logaddexp]


def assigned(x, keep):
    x = x.clone()
    x[~keep] = 0.5
    return x


SELECTIONS = [
    lambda x, keep: torch.where(keep, x, 0.25),
    lambda x, keep: x.masked_fill(~keep, 0.0),
    lambda x, keep: x[keep.all(1)].sum(0).expand_as(x),
    lambda x, keep: x * keep,
    assigned,
]


class Graph:
    """Leaves hold zeros that stay, zeros that move with the weights, NaN and infinity. Selections often miss them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.start = self.numbers()
        self.row, self.steps = self.random.randrange(1, ROWS), []
        self.leaves = [self.leaf() for _ in range(2)]
        for size in range(2, self.random.randint(5, 9)):
            self.steps.append(self.step(size))
        self.last_keep = self.keep() if self.random.random() < 0.7 else torch.ones(ROWS, 3, dtype=torch.bool)
        self.neighbour = self.random.choice([0, 0, 1e4])  # a large gradient must hide nothing beside it

    def numbers(self):
        """Multiples of 1/64, so that the zeros are exact in both precisions."""
        return torch.tensor([[self.random.randint(20, 90) / 64 for _ in range(3)] for _ in range(ROWS)])

    def leaf(self):
        data, kind = self.numbers(), self.random.choice(["stays", "stays", "moves", "moves", "nan", "inf", "healthy"])
        place = (self.row, self.random.choice([slice(None), 1]))
        if kind == "moves":
            data[place] = -self.start[place]
            return lambda w: w + data.to(w)
        if kind != "healthy":
            data[place] = {"stays": 0.0, "nan": NAN, "inf": INF}[kind]
        return lambda w: w * data.to(w)

    def keep(self):
        keep = torch.ones(ROWS, 3, dtype=torch.bool)
        row = self.row if self.random.random() < 0.8 else self.random.randrange(1, ROWS)
        keep[row, self.random.choice([slice(None), slice(None), 1])] = False
        return keep

    def step(self, size):
        first, second, roll = (
            self.random.choice([size - 1, size - 1, 0, 1]),
            self.random.randrange(size),
            self.random.random(),
        )
        if size == 2 or roll < 0.15:
            op, leaf = self.random.choice(SINGULAR), self.random.randrange(2)
            return lambda values: op(values[leaf])
        if roll < 0.5:
            op = self.random.choice(SMOOTH)
            return lambda values: op(values[first])
        if roll < 0.8:
            op = self.random.choice(BINARY)
            return lambda values: op(values[-1], values[second])
        op, keep = self.random.choice(SELECTIONS), self.keep()
        # The oracle reads a product with a mask as the selection that it stands for.
        oracle = (lambda x, keep: torch.where(keep, x, 0.0)) if op is SELECTIONS[3] else op
        return lambda values: (oracle if values[-1].dtype is torch.float64 else op)(
            values[-1], keep.to(values[-1].device)
        )

    def loss(self, w):
        values = [leaf(w) for leaf in self.leaves]
        for step in self.steps:
            values.append(step(values))
        return (values[-1] + 0.5 * values[2].tanh())[self.last_keep.to(w.device)].sin().sum() + self.neighbour * w[0, 0]

    def slopes(self):
        """From above and from below. A side on which the loss is not defined gives NaN."""
        start, neighbour, self.neighbour = self.start.double(), self.neighbour, 0
        nudges = 1e-7 * torch.eye(start.numel(), dtype=torch.float64).view(-1, *start.shape)
        here = self.loss(start)
        found = torch.tensor(
            [[(self.loss(start + side * each) - here) / (side * 1e-7) for each in nudges] for side in (1, -1)]
        )
        found[:, 0] += neighbour
        self.neighbour = neighbour
        return found


def is_right(gradient, slopes, fidelity):
    """An exact gradient is the slope on each side that has one. A convention may lie between two, as at a kink."""
    above, below = torch.where(slopes.isnan(), slopes.flip(0), slopes)
    slack = 1e-3 * gradient[1:].abs().max() + 1e-4 + 1e-6 * gradient.abs()
    if fidelity == "exact":
        return bool(((gradient - above).abs().maximum((gradient - below).abs()) <= slack).all())
    return bool(((above.minimum(below) - slack <= gradient) & (gradient <= above.maximum(below) + slack)).all())


def verdicts(seeds, device):
    """For each graph whose gradient is not finite: its seed, and the label, the action, `replayed` or `wrong`."""
    for seed in seeds:
        graph = Graph(seed)
        model = Weights(graph.start).to(device)

        def loss(graph=graph, model=model):
            return graph.loss(model.w)

        if plain_gradient(model, loss).isfinite().all():
            continue
        guarded = Guarded(model, {"reproducers": False})
        first = guarded.step(loss)
        if first.gradient is None:
            yield seed, first.incident.action
            continue
        slopes, again, fidelity = graph.slopes(), guarded.step(loss), first.incident.fidelity
        guarded.step(model.w.sum)
        after_a_pause = guarded.step(loss)
        is_replayed = again.forwards > 1 or after_a_pause.forwards > 1
        are_right = all(is_right(each.gradient.cpu(), slopes, fidelity) for each in (first, again, after_a_pause))
        yield seed, "wrong" if not are_right else "replayed" if is_replayed else fidelity


def test_every_repair_matches_float64_finite_differences(device, sweep):
    count = (200 if device.type == "cpu" else 27) * (15 if sweep else 1)
    found = dict(verdicts(range(count), device))
    assert [seed for seed, verdict in found.items() if verdict == "wrong"] == []
    # A guard that skipped everything would pass the check above.
    seen = Counter(found.values())
    assert seen["exact"] >= count / 4 and seen["skipped"] >= count / 10 and seen["convention"] >= count // 100, seen
    assert seen["replayed"] <= count / 20, seen  # a later step needs a trace only if a sum in it is infinite


@pytest.fixture
def zeros_count_as_selected(monkeypatch):
    plain = MendingPass._arrive

    def arrive(self, edge, cotangent, causes):
        cotangent, live = plain(self, edge, cotangent, causes)
        if cotangent is None:
            return cotangent, live
        return cotangent.clone(), cotangent != 0 if live is None else live & (cotangent != 0)

    monkeypatch.setattr(MendingPass, "_arrive", arrive)


def test_the_property_fails_when_a_zero_cotangent_is_taken_for_a_selection(zeros_count_as_selected):
    assert any(verdict == "wrong" for _, verdict in verdicts(range(300), "cpu"))
