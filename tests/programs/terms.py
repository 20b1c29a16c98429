"""Healthy terms of a loss, which a repair elsewhere must leave as they are."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH = 8, 4
MISSING = -999.9


class Term:
    """One summand of the loss, computed from the features `h`, a head of its own and its part of the batch."""

    outputs = 1
    has_scale = False

    @property
    def name(self):
        return type(self).__name__

    def head(self):
        head = nn.Linear(WIDTH, self.outputs, bias=False)
        if self.has_scale:
            head.scale = nn.Parameter(torch.tensor(0.1))
        return head

    def data(self, step, rows):
        """Its part of a batch. A fault spoils `rows`, of which a healthy step has none."""
        return {}

    def written(self, h, head, data):
        """The term as the user wrote it."""
        raise NotImplementedError

    def by_hand(self, h, head, data):
        """The term as the user would fix it. Where there is no true gradient, this one is not finite either."""
        return self.written(h, head, data)

    def approximated(self, h, head, data):
        """The fix that a policy which accepts `approximate` allows too."""
        return self.by_hand(h, head, data)


def column(rows, there, elsewhere):
    values = torch.zeros(ROWS) + elsewhere
    values[rows] = there
    return values


def scores():
    """Some are exactly 0.7 in float32, which is less than 0.7 in float64."""
    return torch.tensor([0.1, 0.7, 0.7, 0.9])[torch.randint(4, (ROWS,))]


def targets_with_gaps():
    return column(torch.randperm(ROWS)[:2], MISSING, torch.randn(ROWS))


@dataclass
class Regression(Term):
    """Every program has it, so that each row counts. Outliers take the loss from under 100 to about 400."""

    has_outliers: bool

    def data(self, step, rows):
        is_outlier = self.has_outliers and bool(torch.rand(()) < 0.5)
        return {"y": torch.randn(ROWS) + 20 * is_outlier}

    def written(self, h, head, data):
        return F.mse_loss(head(h)[:, 0], data["y"])


@dataclass
class Threshold(Term):
    def data(self, step, rows):
        return {"score": scores()}

    def written(self, h, head, data):
        label = (data["score"] >= 0.7).float()
        return F.binary_cross_entropy_with_logits(head(h)[:, 0], label)


@dataclass
class Sentinel(Term):
    def data(self, step, rows):
        return {"y": targets_with_gaps()}

    def written(self, h, head, data):
        is_known = data["y"] != MISSING
        return torch.where(is_known, head(h)[:, 0] - data["y"], 0).abs().mean()


@dataclass
class Cast(Term):
    """Pulls the weights to values that survive export."""

    dtype: torch.dtype

    def written(self, h, head, data):
        rounded = head.weight.detach().to(self.dtype).float()
        return 300 * (head.weight - rounded).pow(2).sum()


@dataclass
class Pairs(Term):
    """Ties each even row to the next, after a warm-up. A row that is dropped takes its pair along."""

    start: int

    def data(self, step, rows):
        return {"weight": 3.0 * (step >= self.start), "row": torch.arange(ROWS)}

    def written(self, h, head, data):
        p = head(h)
        return data["weight"] * (p[0:-1:2] - p[1::2]).pow(2).mean()

    def by_hand(self, h, head, data):
        p = head(h)
        is_pair = data["row"][:-1] // 2 == data["row"][1:] // 2
        return data["weight"] * (p[:-1] - p[1:])[is_pair].pow(2).mean()


def draw_terms(random):
    choices = [Threshold(), Sentinel(), Cast(random.choice([torch.bfloat16, torch.half])), Pairs(random.randint(1, 2))]
    return random.sample(choices, random.choice([0, 1]))
