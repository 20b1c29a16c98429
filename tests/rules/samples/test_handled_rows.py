"""A row whose NaN or infinity the step handles must stay, beside one that has to go."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import INF, NAN, flat_gradient, plain_gradient
from rules.samples.runs import Run, net, regression, table, without


def fills_the_last_column(model, batch):
    x = batch["x"]
    return F.mse_loss(model(torch.cat([x[:, :2], x[:, 2:].nan_to_num(0, 0, 0)], 1)), batch["y"])


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("gaps", [[4, 5, 6], range(1, 16), range(16)], ids=["some", "most", "all"])
def test_an_optional_column(value, gaps):
    run = Run(net(torch.nn.LayerNorm(5)), fills_the_last_column)
    for bad in ([0], [5], [2, 6], []):
        batch = table(16, bad, value)
        batch["x"][list(gaps), 2] = value
        if not bad:
            assert run.step(batch) is None
            continue
        (culprit,) = run.assert_drops(batch, bad, without(batch, bad)).culprits
        assert (culprit.samples, culprit.bad_column) == (tuple(bad), 1)


def selected(errors, batch):
    return torch.where(batch["known"] > 0, errors, 0).mean()


def multiplied(errors, batch):
    return (errors * batch["known"]).mean()


@pytest.mark.parametrize("reduce", [selected, multiplied])
def test_missing_labels_that_only_a_mask_tells_from_bad_ones(reduce):
    def loss(model, batch):
        return reduce((model(batch["x"]) - batch["y"]).square(), batch)

    run = Run(net(), loss)
    for bad, missing in (([3], []), ([], [6]), ([3], [1, 6]), ([2, 7], [0, 4, 5, 9])):
        batch = table(10) | {"known": torch.ones(10)}
        batch["known"][missing] = 0
        expected = plain_gradient(run.model, lambda batch=batch, bad=bad: loss(run.model, without(batch, bad)))
        batch["y"][bad + missing] = NAN
        incident = run.step(batch)
        assert (incident.action, incident.dropped_samples) == ("repaired", tuple((0, row) for row in bad))
        torch.testing.assert_close(flat_gradient(run.model), expected)


def test_random_gaps_among_bad_rows(sweep):
    def loss(model, batch):
        y = torch.where(batch["is_optional"], batch["y"].nan_to_num(0, 0, 0), batch["y"])
        return fills_the_last_column(model, batch | {"y": y})

    for seed in range(300 if sweep else 6):
        draws = random.Random(seed)
        torch.manual_seed(seed)
        run = Run(net(), loss)
        for _ in range(3):
            count = draws.randint(10, 24)
            batch = table(count) | {"is_optional": torch.rand(count) < 0.5}
            bad = draws.sample(range(count), draws.randint(1, 3))
            batch["x"][torch.rand(count) < 0.3, 2] = draws.choice([NAN, INF])
            batch["y"][batch["is_optional"] & (torch.rand(count) < 0.5)] = NAN
            for row in bad:
                if draws.random() < 0.5:
                    batch["x"][row, 0] = NAN
                else:
                    batch["is_optional"][row] = False
                    batch["y"][row] = draws.choice([NAN, INF])
            run.assert_drops(batch, bad, without(batch, bad), f"seed {seed}")


@pytest.mark.parametrize("middle", [[], [torch.nn.Dropout(0.3)]], ids=["plain", "dropout"])
def test_a_later_step_takes_two_replays_and_reports_as_the_first(middle):
    run = Run(net(*middle), regression)
    first, later = (run.assert_drops(batch, [3], without(batch, [3])) for batch in (table(bad=[3]), table(bad=[3])))
    assert (later.replays, later.cause, later.advice) == (2, "input", first.advice)
    assert later.culprits == first.culprits


def test_a_second_input_that_is_to_blame_is_traced_and_named():
    run = Run(net(), regression)
    run.step(table(bad=[1]))
    batch = table(bad=[2])
    batch["y"][2] = NAN
    assert run.assert_drops(batch, [2], without(batch, [2])).path
    batch["y"][5] = NAN
    incident = run.assert_drops(batch, [2, 5], without(batch, [2, 5]))
    assert "batch['y']" in [each.input for each in incident.culprits]


def test_dropout_that_is_switched_on_later_costs_no_step():
    run = Run(net(dropout := torch.nn.Dropout(0.0)), regression)
    for dropout.p in (0.0, 0.0, 0.3, 0.3):
        batch = table(bad=[3])
        incident = run.assert_drops(batch, [3], without(batch, [3]))
    assert incident.replays == 2
