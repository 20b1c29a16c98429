"""Random spellings of means, on random ways into the loss, against the loss written by hand in float64."""

import random

import torch
import torch.nn.functional as F
from harness import Guarded, Weights, plain_gradient
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

ROWS, COLUMNS = 4, 5
TOTALS = [
    lambda e, m: (e * m).sum(1),
    lambda e, m: (m.to(e.dtype) * e).T.sum(0),
    lambda e, m: torch.where(m, e, 0).sum(-1),
    lambda e, m: e.masked_fill(~m, 0).sum(1, keepdim=True).squeeze(1),
    lambda e, m: torch.einsum("rc,rc->r", e, m.to(e.dtype)),
    lambda e, m: (e[:, None] @ m[..., None].to(e.dtype)).flatten(),
    lambda e, m: torch.stack([row[keep].sum() for row, keep in zip(e, m, strict=True)]),
    lambda e, m: e.new_zeros(ROWS).index_add(0, m.nonzero()[:, 0], e[m]),
    lambda e, m: e.clone().mul_(m).cumsum(1)[:, -1],
    lambda e, m: F.l1_loss(e * m, -1.0 * m, reduction="none").sum(1) - (m * 1.0).sum(1),
]
COUNTS = [
    lambda m: m.sum(1),
    lambda m: m.float().sum(1),
    lambda m: m.count_nonzero(1).float(),
    lambda m: COLUMNS - (~m).sum(1),
    lambda m: m.float().mean(1) * COLUMNS,
    lambda m: torch.bincount(m.nonzero()[:, 0], minlength=ROWS),
    lambda m: torch.tensor([len(row.nonzero()) for row in m]),
]
QUOTIENTS = [
    lambda total, count: total / count,
    lambda total, count: torch.true_divide(total, other=count),
    lambda total, count: total.clone().div_(count),
    lambda total, count: total * (1 / count),
    lambda total, count: count.float().reciprocal().mul(total),
    lambda total, count: torch.stack([a / int(b) for a, b in zip(total, count.round(), strict=True)]),
]
HARMLESS = [
    lambda v, y: 1 - 0.5 * v,
    lambda v, y: v / 3 + y[:, 0].square(),
    lambda v, y: v * torch.arange(1, ROWS + 1),
    lambda v, y: v.flip(0).cumsum(0),
    lambda v, y: v.clone().sub_(y[:, 1]),
    lambda v, y: torch.cat([v, y[:, 2]]).view(2, ROWS).mean(0),
    lambda v, y: v @ torch.ones(ROWS, ROWS, dtype=v.dtype).triu(),
    lambda v, y: (v.sum().item(), v.exp(), v)[-1],
    lambda v, y: v + v.detach(),
]
MATTERING = [
    lambda v, y: (v - y[:, 0]).square(),
    lambda v, y: (v - y[:, 0] + 50).abs(),
    lambda v, y: F.relu(v + y[:, 0] + 50),
    lambda v, y: torch.maximum(v, y[:, 0]),
    lambda v, y: v * y[:, 0],
    lambda v, y: v + v.detach() * y[:, 0],
    lambda v, y: v + v.sum().item() * y[:, 0],
    lambda v, y: v + torch.where(v < 1, y[:, 0], 0),
    lambda v, y: v.softmax(0) * torch.arange(ROWS),
]


def check(seed):
    """Returns what was done with the first step."""
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    total, count, quotient = (draw.choice(each) for each in (TOTALS, COUNTS, QUOTIENTS))
    way, matters = draw.choices(HARMLESS, k=draw.randrange(4)), draw.random() < 0.35
    if matters:
        way.insert(draw.randint(0, len(way)), draw.choice(MATTERING))
    is_checkpointed, start = draw.random() < 0.25, torch.rand(COLUMNS) + 0.5

    def loss_of(w, x, mask, means):
        y = (x.to(w.dtype) * w).tanh()
        value = means(y.square() + 0.1, mask)
        for step in way:
            value = step(value, y)
        return value.sum() + y.sum()

    def as_written(errors, mask):
        def means(errors):
            return quotient(total(errors, mask), count(mask))

        return checkpoint(means, errors, use_reentrant=False) if is_checkpointed else means(errors)

    def by_hand(errors, mask):
        return (errors * mask).sum(1) / mask.sum(1).clamp(min=1)

    model, exact, actions = Weights(start), Weights(start.double()), []
    guarded = Guarded(model)
    for _ in range(2):  # other rows are empty each time
        x, mask = torch.randn(ROWS, COLUMNS), torch.rand(ROWS, COLUMNS) < 0.6
        mask[draw.sample(range(ROWS), draw.randint(1, ROWS))] = False
        unguarded = plain_gradient(model, lambda: loss_of(model.w, x, mask, as_written))  # noqa: B023
        outcome = guarded.step(lambda: loss_of(model.w, x, mask, as_written))  # noqa: B023
        actions.append(outcome.incident.action if outcome.incident else "mended")
        if unguarded.isfinite().all():
            assert actions[-1] in ("observed", "mended")
            assert_close(outcome.gradient, unguarded)
        elif matters:
            assert actions[-1] == "skipped"
            assert "empty_mean_matters" in outcome.incident.reason_codes
        else:
            expected = loss_of(exact.w, x, mask, by_hand)
            assert actions[-1] == ("mended" if "repaired" in actions[:-1] else "repaired"), outcome.incident.reason
            assert_close(outcome.loss.double(), expected.detach(), rtol=1e-4, atol=1e-4)
            assert_close(outcome.gradient.double(), torch.autograd.grad(expected, exact.w)[0], rtol=1e-4, atol=1e-4)
        assert not outcome.incident or outcome.incident.culprits[0].emptiness
    return actions[0]


def test_random_means(sweep):
    assert set(map(check, range(300 if sweep else 40))) == {"repaired", "skipped", "observed"}
