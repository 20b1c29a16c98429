"""Steps that cannot do without a row, though they would run without it."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import NAN, flat_gradient, plain_gradient
from rules.samples.runs import PARTIAL, Run, net, regression, table, without
from torch.utils.checkpoint import checkpoint

from gradguard import GuardedOptimizer
from gradguard._torch import CheckedIndices
from gradguard.rules.samples.shuffles import shuffles_of

PAIRINGS = {
    "neighbours": lambda p: p[0:-1:2] - p[1::2],
    "roll": lambda p: p - p.roll(1),
    "halves": lambda p: torch.sub(*p.chunk(2)),
    "flip": lambda p: p - p.flip(0),
    "groups of four": lambda p: p.view(-1, 4) - p.view(-1, 4).mean(1, keepdim=True),
}


@pytest.mark.parametrize("pairing", PAIRINGS.values(), ids=PAIRINGS)
def test_a_pairing_that_is_switched_on_later_is_never_made_anew(pairing):
    weight = Mock(return_value=0.0)

    def loss(model, batch):
        extra = pairing(model(batch["x"])).square().mean() if weight() else 0
        return regression(model, batch) + extra

    run = Run(net(), loss)
    assert run.step(table(bad=[0])).action == "repaired"
    weight.return_value = 1.0
    for count, bad in ((4, [1]), (8, [0, 2]), (8, [0, 2, 5, 7]), (16, [3])):
        assert run.step(table(count, bad)).action == "skipped", (count, bad)


def only_in_the_gradient(out, y):
    return ((out - out.detach()) * (y - y.roll(1))).mean()


def behind_a_missing_label(model, batch):
    out = model(batch["x"])
    errors = torch.where(batch["other"].isnan(), 0, (out - batch["other"]).square())
    return errors.mean() + only_in_the_gradient(out, batch["y"])


def under_a_checkpoint(model, batch):
    out = checkpoint(lambda x: F.dropout(model(x), 0.2), batch["x"], use_reentrant=False)
    return only_in_the_gradient(out, batch["y"])


def on_rows_drawn_at_random(model, batch):
    out = model(batch["x"])
    return torch.where(torch.rand(len(out)) < 0.8, out - out.flip(0), out).square().mean()


def on_steps_drawn_at_random(model, batch):
    out = model(batch["x"])
    return (out - out.flip(0) if torch.rand(()) < 0.8 else out).square().mean()


@pytest.mark.parametrize(
    "loss", [behind_a_missing_label, under_a_checkpoint, on_rows_drawn_at_random, on_steps_drawn_at_random]
)
def test_a_pairing_that_is_hard_to_see(loss):
    run = Run(net(), loss)
    batch = table(12, [3]) | {"other": torch.randn(12)}
    batch["other"][7] = NAN
    torch.manual_seed(0)  # whose first draw is 0.5
    assert run.step(batch).action == "skipped"


def test_no_grouping_survives_the_shuffles():
    def groupings(count):
        for size in (each for each in range(2, count) if count % each == 0):
            for grid in (np.arange(count).reshape(-1, size), np.arange(count).reshape(size, -1).T):
                yield {frozenset(group) for group in grid.tolist()}
        yield from ({frozenset([row])} for row in range(count))
        if count > 3:
            yield {frozenset([row, count - 1 - row]) for row in range(count)}
            yield {frozenset([row, (row + 1) % count]) for row in range(count)}

    for count in range(3, 130):
        shuffles = shuffles_of(count)
        assert all(sorted(each) == list(range(count)) for each in shuffles)
        for groups in groupings(count):
            assert any({frozenset(each[row] for row in group) for group in groups} != groups for each in shuffles)


SECOND_SETS = {
    "prototypes": lambda out, batch: (out[:, None] - batch["other"]).square().logsumexp(1).mean(),
    "with labels": lambda out, batch: F.mse_loss((out[:, None] - batch["other"]).softmax(1) @ batch["more"], out),
    "attended to": lambda out, batch: (
        (F.scaled_dot_product_attention(out[:, None], batch["other"][:, None], batch["more"][:, None])[:, 0] - out)
        .square()
        .mean()
    ),
    "by their mean": lambda out, batch: (out.mean() - batch["other"].mean()).square(),
    "sorted": lambda out, batch: F.mse_loss(out.sort().values, batch["other"].sort().values),
    "all alike": lambda out, batch: (out[:, None] - batch["zeros"]).exp().sum(1).mean(),
    "a list": lambda out, batch: (out - sum(batch["numbers"])).square().mean(),
}
COLUMNS = {
    "more columns": lambda out, batch: ((out - batch["other"]) * batch["more"]).square().mean(),
    "in-batch negatives": lambda out, batch: F.cross_entropy(out[:, None] * batch["other"], torch.arange(len(out))),
    "zipped": lambda out, batch: sum(each * number for each, number in zip(out, batch["numbers"], strict=True)),
    "a constant mask": lambda out, batch: (out[None] + batch["zeros"][None]).square().mean(),
    "unused": lambda out, batch: 0.0,
}


def with_more(rows):
    batch = table(bad=rows) | {"other": torch.randn(8), "more": torch.randn(8), "zeros": torch.zeros(8)}
    return batch | {"numbers": torch.randn(8).tolist()}


@pytest.mark.parametrize("term", SECOND_SETS.values(), ids=SECOND_SETS)
def test_a_second_set_inside_the_batch_loses_no_entry(term):
    is_on = Mock(return_value=False)
    run = Run(net(), lambda model, batch: regression(model, batch) + (term(model(batch["x"]), batch) if is_on() else 0))
    assert run.step(with_more([1])).action == "repaired"
    is_on.return_value = True
    incident = run.step(with_more([3]))
    assert incident.action == "skipped" and "unpaired_row_sets" in incident.reason_codes, incident.reason


@pytest.mark.parametrize("term", COLUMNS.values(), ids=COLUMNS)
def test_parts_that_belong_to_the_rows_lose_theirs(term):
    batch = with_more([3])
    by_hand = without({name: torch.as_tensor(part) for name, part in batch.items()}, [3])
    run = Run(net(), lambda model, batch: regression(model, batch) + term(model(batch["x"]), batch))
    run.assert_drops(batch, [3], by_hand)


TOTALS = {
    "a count": lambda y: int((y > -0.5).sum()),
    "a sum": lambda y: y.square().sum(),
    "an array": lambda y: np.array([y.abs().sum() + 1]),
    "weights of classes": lambda y: 1 / (1 + (y > 0).long().bincount(minlength=2)),
}


@pytest.mark.parametrize("total", TOTALS.values(), ids=TOTALS)
@pytest.mark.parametrize("is_read", [True, False])
def test_a_total_in_the_batch_is_never_left_stale(total, is_read):
    def loss(model, batch):
        return regression(model, batch) / (torch.as_tensor(batch["total"]).sum() if is_read else 1)

    run = Run(net(), loss)
    batch = table(bad=[3])
    more = {"total": total(batch["y"])}
    if is_read:
        incident = run.step(batch | more)
        assert incident.action == "skipped" and "stale_row_total" in incident.reason_codes
    else:
        run.assert_drops(batch | more, [3], without(batch, [3]) | more)


@pytest.mark.parametrize(
    ("number", "drops"),
    [
        (lambda mask: mask.sum(), False),
        (lambda mask: 1 / mask.sum().item(), False),
        (len, False),
        (lambda _: 2.5, True),
    ],
    ids=["a count", "its reciprocal", "the number of rows", "a setting"],
)
def test_a_total_among_a_closures_variables(number, drops):
    model = net()
    x, y = table(bad=[3]).values()
    mask = torch.arange(8) < 6
    divisor = number(mask)

    def closure():
        model.zero_grad()
        (loss := ((model(x) - y).square() * mask).sum() / divisor).backward()
        return loss

    kept = torch.arange(8) != 3
    expected = plain_gradient(model, lambda: ((model(x[kept]) - y[kept]).square() * mask[kept]).sum() / divisor)
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model, PARTIAL)
    optimizer.step(closure)
    assert optimizer.skipped != drops
    if drops:
        torch.testing.assert_close(flat_gradient(model), expected)


PICKS = {
    "subscript": lambda x, index: x[index],
    "after a mask": lambda x, index: x.T[torch.tensor([True, False, True]), index],
    "assignment": lambda x, index: x.clone().index_put_((index,), torch.tensor(1.0)),
    "index_select": lambda x, index: x.index_select(0, index),
    "index_add": lambda x, index: x.index_add(0, index, torch.ones(2, 3)),
    "gather": lambda x, index: x.gather(0, index[:, None]),
    "embedding": lambda x, index: F.embedding(index, x),
    "labels": lambda x, index: F.cross_entropy(x.T, torch.cat([index, torch.tensor([-100])])),
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_an_index_beyond_the_rows_raises_before_its_kernel_runs(pick):
    x = torch.randn(4, 3)
    expected = pick(x, torch.tensor([0, 3]))
    with CheckedIndices():
        torch.testing.assert_close(pick(x, torch.tensor([0, 3])), expected)
        with pytest.raises(IndexError, match="an index of"):
            pick(x, torch.tensor([0, 4]))
