"""Terms of a loss that fail on some batches, each with its fix by hand."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from programs.layers import Recompute
from programs.terms import MISSING, ROWS, WIDTH, Term, column, scores, targets_with_gaps

NAN, INF = float("nan"), float("inf")
SINGULAR_OPS = {"log": torch.log, "sqrt": torch.sqrt, "reciprocal": lambda x: 0.1 / x}


class Fault(Term):
    blames_rows = True
    """Whether the rows that it spoils are bad samples, which a policy may drop."""


@dataclass
class WhereOverSingular(Fault):
    op: str

    def data(self, step, rows):
        return {"gain": column(rows, 0, 1)}

    def written(self, h, head, data):
        depth = head(h)[:, 0].sigmoid() * data["gain"]
        return torch.where(depth > 0, SINGULAR_OPS[self.op](depth), 0).mean()

    def by_hand(self, h, head, data):
        depth = head(h)[:, 0].sigmoid() * data["gain"]
        return SINGULAR_OPS[self.op](depth[depth > 0]).sum() / len(h)


@dataclass
class NanLabels(Fault):
    hidden_by: str

    def data(self, step, rows):
        return {"y": column(rows, NAN, torch.randn(ROWS))}

    def written(self, h, head, data):
        is_known = data["y"].isfinite()
        error = (head(h)[:, 0] - data["y"]) ** 2
        if self.hidden_by == "product":
            return (error * is_known).sum() / is_known.sum()
        if self.hidden_by == "indexing":
            return error[is_known].mean()
        return error.nanmean()

    def by_hand(self, h, head, data):
        is_known = data["y"].isfinite()
        return F.mse_loss(head(h)[is_known, 0], data["y"][is_known])


@dataclass
class PlantedMask(Fault):
    """A learned temperature multiplies logits that a mask has set to -inf."""

    outputs = 3
    has_scale = True

    def data(self, step, rows):
        mask = torch.zeros(ROWS, 3)
        mask[rows, 2] = -INF
        return {"mask": mask}

    def written(self, h, head, data):
        logits = (head(h) + data["mask"]) * head.scale.exp()
        return -logits.log_softmax(1)[:, 0].mean()

    def by_hand(self, h, head, data):
        logits = head(h) * head.scale.exp() + data["mask"]
        return -logits.log_softmax(1)[:, 0].mean()


@dataclass
class NormAtZero(Fault):
    is_recomputed: bool
    """Whether the lengths then enter a block that calls backward inside its own."""

    def data(self, step, rows):
        return {"gain": column(rows, 0, 1)[:, None]}

    def written(self, h, head, data):
        return self.scored((h * data["gain"]).pow(2).sum(1, keepdim=True).sqrt(), head)

    def by_hand(self, h, head, data):
        return self.scored((h * data["gain"]).norm(dim=1, keepdim=True), head)

    def scored(self, length, head):
        lengths = length.expand(-1, WIDTH)
        return (Recompute.apply(lengths, head) if self.is_recomputed else head(lengths)).pow(2).mean()


def masked_mean(values, mask):
    return (values * mask).sum(0) / mask.sum(0)


def masked_mean_or_zero(values, mask):
    return (values * mask).sum(0) / mask.sum(0).clamp(min=1)


@dataclass
class EmptyMean(Fault):
    """Once it is squared, the value of a mean over nothing matters, and zero is only an approximation."""

    is_squared: bool
    blames_rows = False

    def data(self, step, rows):
        return {"y": torch.randn(ROWS), "mask": column(slice(0, 3), 0, 0 if rows else 1)}

    def written(self, h, head, data, mean=masked_mean):
        error = mean((head(h)[:, 0] - data["y"]) ** 2, data["mask"])
        return 0.1 * error**2 if self.is_squared else error

    def by_hand(self, h, head, data):
        return self.written(h, head, data, masked_mean if self.is_squared else masked_mean_or_zero)

    def approximated(self, h, head, data):
        return self.written(h, head, data, masked_mean_or_zero)


@dataclass
class AbsentClass(Fault):
    """Shares its helper with `EmptyMean`, but handles the NaN itself. A zero there would dilute the mean."""

    blames_rows = False

    def data(self, step, rows):
        return {"y": torch.randn(ROWS, 1), "classes": torch.eye(3)[torch.arange(ROWS) % (2 if rows else 3)]}

    def written(self, h, head, data):
        return masked_mean((head(h) - data["y"]) ** 2, data["classes"]).nanmean()

    def by_hand(self, h, head, data):
        present = data["classes"][:, data["classes"].any(0)]
        return masked_mean((head(h) - data["y"]) ** 2, present).mean()


def overflowing(rows, dtype):
    """A shift of the logits after which `exp` overflows."""
    return column(rows, 15 if dtype is torch.half else 95, 0)


@dataclass
class NaiveSoftplus(Fault):
    """Makes its labels in the function that overflows."""

    dtype: torch.dtype

    def data(self, step, rows):
        return {"shift": overflowing(rows, self.dtype), "score": scores()}

    def written(self, h, head, data):
        z = (head(h)[:, 0] + data["shift"]).to(self.dtype)
        label = (data["score"] >= 0.7).to(self.dtype)
        return (torch.log(1 + torch.exp(z)) - label * z).float().mean()

    def by_hand(self, h, head, data):
        z = (head(h)[:, 0] + data["shift"]).to(self.dtype).double()
        label = data["score"] >= 0.7
        return (F.softplus(z) - label * z).mean().float()


@dataclass
class NaiveSoftmax(Fault):
    """Looks for a sentinel in the function that overflows."""

    dtype: torch.dtype
    outputs = 3

    def data(self, step, rows):
        return {"shift": overflowing(rows, self.dtype)[:, None], "y": targets_with_gaps()}

    def written(self, h, head, data):
        odds = (head(h) + data["shift"]).to(self.dtype).exp()
        p = (odds / odds.sum(1, keepdim=True)).float()
        return F.huber_loss(p[:, 0], torch.where(data["y"] != MISSING, data["y"], 0.5))

    def by_hand(self, h, head, data):
        p = (head(h) + data["shift"]).to(self.dtype).double().softmax(1).float()
        return F.huber_loss(p[:, 0], torch.where(data["y"] != MISSING, data["y"], 0.5))


@dataclass
class RoundedToInfinity(Fault):
    """Platt scaling of a probability that rounds to 1. Its logit is infinite, although nobody planted that."""

    has_scale = True

    def data(self, step, rows):
        return {"score": column(rows, 18, torch.randn(ROWS)), "y": column(rows, 0, torch.rand(ROWS).round())}

    def written(self, h, head, data):
        p = data["score"].sigmoid()
        return ((head.scale * torch.log(p / (1 - p))).sigmoid() - data["y"]).pow(2).mean()

    def by_hand(self, h, head, data):
        return ((head.scale * data["score"]).sigmoid() - data["y"]).pow(2).mean()

    def approximated(self, h, head, data):
        saturated = (head.scale.detach() * INF).sigmoid()
        p = torch.where(data["score"] > 17, saturated, (head.scale * data["score"]).sigmoid())
        return (p - data["y"]).pow(2).mean()


@dataclass
class SingularSlope(Fault):
    """The root of a variance that is zero, and that the features move. Its slope is infinite unless it is squared."""

    is_squared: bool
    has_scale = True

    def data(self, step, rows):
        return {"is_flat": column(rows, 1, 0)}

    def variance(self, h, head, data):
        spread = F.softplus(h[:, 0])
        return (spread - spread.detach() * data["is_flat"]) * head.scale.exp()

    def error(self, deviation):
        return ((deviation**2 if self.is_squared else deviation) - 2).pow(2).mean()

    def written(self, h, head, data):
        return self.error(self.variance(h, head, data).sqrt())

    def by_hand(self, h, head, data):
        if self.is_squared:
            return (self.variance(h, head, data) - 2).pow(2).mean()
        return self.written(h, head, data)

    def approximated(self, h, head, data):
        variance = self.variance(h, head, data)
        return self.error(torch.where(variance > 0, variance, 1).sqrt() * (variance > 0))


@dataclass
class ZeroInitialised(Fault):
    """A head that starts at zero, is split into magnitude and phase, and is put together again."""

    blames_rows = False

    def head(self):
        head = nn.Linear(WIDTH, 2)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return head

    def data(self, step, rows):
        return {"y": torch.randn(ROWS, 2), "is_on": bool(rows)}

    def written(self, h, head, data):
        if not data["is_on"]:
            return 0
        real, imaginary = head(h).unbind(1)
        magnitude = (real**2 + imaginary**2).sqrt()
        phase = torch.atan2(imaginary, real)
        return F.mse_loss(magnitude[:, None] * torch.stack([phase.cos(), phase.sin()], 1), data["y"])

    def by_hand(self, h, head, data):
        return F.mse_loss(head(h), data["y"]) if data["is_on"] else 0

    def approximated(self, h, head, data):
        out = head(h)
        return F.mse_loss(out * out.any(1, keepdim=True), data["y"]) if data["is_on"] else 0


@dataclass
class BadRow(Fault):
    """A NaN in the model's input. Only dropping its row can help."""

    def written(self, h, head, data):
        return 0


def draw_faults(random, may_drop_rows):
    def sometimes():
        return random.random() < 0.35

    def narrow_type():
        return random.choice([torch.float32, torch.float32, torch.half])

    choices = [
        WhereOverSingular(random.choice(list(SINGULAR_OPS))),
        NanLabels(random.choice(["product", "indexing", "nanmean"])),
        PlantedMask(),
        NormAtZero(sometimes()),
        EmptyMean(sometimes()),
        AbsentClass(),
        NaiveSoftplus(narrow_type()),
        NaiveSoftmax(narrow_type()),
        RoundedToInfinity(),
        SingularSlope(sometimes()),
        ZeroInitialised(),
        BadRow(),
    ]
    faults = random.sample(choices, random.choice([1, 1, 1, 2]))
    if may_drop_rows and BadRow() not in faults and random.random() < 0.4:
        faults[0] = BadRow()
    if isinstance(faults[0], EmptyMean) and random.random() < 0.3:
        faults[1:] = [AbsentClass()]
    return faults
