"""Every repair of a random expression graph must equal finite differences of its loss in float64."""

import random
from collections import Counter

import torch
from harness import INF, NAN, Guarded, Weights, plain_gradient

GRAPHS = 400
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

    def numbers(self):
        """Multiples of 1/64, so that the zeros are exact in both precisions."""
        return torch.tensor([[self.random.randint(20, 90) / 64 for _ in range(3)] for _ in range(ROWS)])

    def leaf(self):
        data, kind = self.numbers(), self.random.choice(["stays", "stays", "moves", "moves", "nan", "inf", "healthy"])
        place = (self.row, self.random.choice([slice(None), 1]))
        if kind == "moves":
            data[place] = -self.start[place]
            return lambda w: w + data.to(w.dtype)
        if kind != "healthy":
            data[place] = {"stays": 0.0, "nan": NAN, "inf": INF}[kind]
        return lambda w: w * data.to(w.dtype)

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
        return lambda values: (oracle if values[-1].dtype is torch.float64 else op)(values[-1], keep)

    def loss(self, w):
        values = [leaf(w) for leaf in self.leaves]
        for step in self.steps:
            values.append(step(values))
        return (values[-1] + 0.5 * values[2].tanh())[self.last_keep].sin().sum()

    def finite_differences(self):
        start = self.start.double()
        nudges = 1e-7 * torch.eye(start.numel(), dtype=torch.float64).view(-1, *start.shape)
        return torch.stack([(self.loss(start + nudge) - self.loss(start - nudge)) / 2e-7 for nudge in nudges])


def test_every_repair_matches_float64_finite_differences():
    seen = Counter()
    for seed in range(GRAPHS):
        graph = Graph(seed)
        model = Weights(graph.start)

        def loss(graph=graph, model=model):
            return graph.loss(model.w)

        if plain_gradient(model, loss).isfinite().all():
            continue
        guarded = Guarded(model)
        first = guarded.step(loss)
        seen[first.incident.fidelity or first.incident.action] += 1
        assert first.incident.replays <= 4
        if first.gradient is not None:
            expected, again = graph.finite_differences(), guarded.step(loss)
            assert again.forwards == 1, f"seed {seed}"
            for outcome in (first, again):
                error = (outcome.gradient - expected).norm()
                assert error <= 1e-3 * expected.norm() + 1e-5, f"seed {seed}: {first.incident}"
    # A guard that skipped everything would pass the checks above.
    assert seen["exact"] >= 120 and seen["convention"] >= 10 and seen["skipped"] >= 40, seen
