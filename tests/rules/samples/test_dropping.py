"""The rule Samples, against the batch filtered by hand."""

import random
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import INF, NAN, flat_gradient, plain_gradient
from rules.samples.runs import PARTIAL, Run, net, regression, table, without
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradguard import GuardedOptimizer, TrainingHalted

TO_ADD = "repair: {accept: [exact, convention, partial]}"

LOSSES = [
    lambda out, y: F.mse_loss(out, y),
    lambda out, y: F.mse_loss(out, y, reduction="sum"),
    lambda out, y: F.cross_entropy(out[:, None] * y, torch.arange(len(y))),
    lambda out, y: -torch.corrcoef(torch.stack([out, y]))[0, 1],
    lambda out, y: -torch.distributions.Normal(out, 1.0).log_prob(y).mean(),
    lambda out, y: (out + torch.randn_like(out) - y).square().mean(),
]


def test_random_steps_are_those_of_the_batch_filtered_by_hand(sweep):
    for seed in range(400 if sweep else 12):
        draws = random.Random(seed)
        torch.manual_seed(seed)
        middle = draws.sample([nn.BatchNorm1d(5), nn.Dropout(0.3), nn.LayerNorm(5), nn.SiLU()], draws.randint(0, 3))
        head, fault = draws.choice(LOSSES), draws.choice(["x", "y", "both", "infinite y", "silence"])

        def loss(model, batch, head=head):
            return head(model(batch["x"] / batch["x"].norm(dim=1, keepdim=True)), batch["y"])

        run = Run(net(*middle), loss)
        for _ in range(3):
            batch = table(count := draws.randint(8, 20))
            rows = draws.sample(range(count), draws.randint(2, count // 3))
            for index, row in enumerate(rows):
                if fault == "silence":
                    batch["x"][row] = 0
                elif fault == "x" or (fault == "both" and index % 2):
                    batch["x"][row, draws.randrange(3)] = NAN
                else:
                    batch["y"][row] = draws.choice([INF, -INF]) if fault == "infinite y" else NAN
            run.assert_drops(batch, rows, without(batch, rows), f"seed {seed}")
            assert run.step(table()) is None


Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    fields: list
    names: list
    weights: np.ndarray
    epoch: int


def test_nested_batches_and_lists_of_strings():
    def batch_of(plain, names):
        weights = np.array([len(name) for name in names], dtype=np.float32)
        return {"inner": Record([Pair(**plain)], names, weights, 2), "split": "train"}

    def loss(model, batch):
        ((x, y),), record = batch["inner"].fields, batch["inner"]
        signs = torch.tensor([1.0 if name[0] == "a" else -1.0 for name in record.names])
        return ((model(x) * signs - y).square() * torch.from_numpy(record.weights)).mean()

    run, names = Run(net(), loss), ["a", "bb", "aaa", "b", "aa", "bbbb"]
    for row in (1, 4):
        plain = table(6, [row])
        batch = batch_of(plain, names)
        run.assert_drops(batch, [row], batch_of(without(plain, [row]), names[:row] + names[row + 1 :]))
        assert len(batch["inner"].names) == len(batch["inner"].fields[0].x) == 6


def test_a_batch_encoding():
    encoding = pytest.importorskip("transformers.tokenization_utils_base").BatchEncoding
    run = Run(net(), lambda model, batch: F.mse_loss(model(batch.x), batch["y"]))
    for row in (2, 5):
        plain = table(bad=[row])
        run.assert_drops(encoding(plain), [row], encoding(without(plain, [row])))


def test_a_nan_that_is_masked_keeps_its_row():
    def loss(model, batch):
        return torch.where(batch["y"].isnan(), 0, (model(batch["x"]) - batch["y"]).square()).mean()

    def by_hand(model, batch):
        return ((model(batch["x"]) - batch["y"].nan_to_num()).square() * ~batch["y"].isnan()).mean()

    batch, run = table(10, [4]), Run(net(), loss)
    batch["y"][[0, 7]] = NAN
    expected = plain_gradient(run.model, lambda: by_hand(run.model, without(batch, [4])))
    assert run.step(batch).dropped_samples == ((0, 4),)
    torch.testing.assert_close(flat_gradient(run.model), expected)


def test_more_silent_rows_than_a_culprit_lists_in_a_flattened_batch():
    def loss(model, batch):
        tokens = batch["x"].flatten(0, 1)
        return model(tokens / tokens.norm(dim=1, keepdim=True)).square().mean()

    batch, rows = {"x": torch.randn(120, 2, 3)}, range(0, 120, 3)
    batch["x"][rows, 1] = 0
    incident = Run(net(), loss).assert_drops(batch, rows, without(batch, rows))
    assert [(each.op, each.rule) for each in incident.culprits] == [("div", "samples")]


def test_dropout_under_a_checkpoint_and_in_attention():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)

    def direct(model, batch):
        return model.layer(batch["x"])[..., 0].square().mean()

    def recomputed(model, batch):
        return checkpoint(model.layer.dropout, model.layer.linear1(batch["x"]), use_reentrant=False).square().mean()

    batch = {"x": torch.randn(6, 5, 4)}
    batch["x"][2, 3] = NAN
    for loss in (direct, recomputed):
        Run(Encoder(), loss).assert_drops(batch, [2], without(batch, [2]))


def smoothed(model, batch):
    return regression(model, batch) + 0.05 * model(batch["x"]).diff().square().mean()


def in_groups(model, batch):
    """The loss is zero whatever the order. Only the gradient shows the groups."""
    out, groups = model(batch["x"]), batch["y"].view(-1, 2)
    return ((out - out.detach()).exp() * (groups - groups.mean(1, keepdim=True)).flatten()).mean()


def over_edges(model, batch):
    source, target = batch["links"]
    return regression(model, {**batch, "x": batch["x"].index_add(0, target, batch["x"][source])})


@pytest.mark.parametrize("policy", [PARTIAL, None], ids=["accepted", "default"])
@pytest.mark.parametrize("loss", [smoothed, in_groups, over_edges])
def test_rows_that_are_not_samples(loss, policy):
    run, links = Run(net(), loss, policy), {"links": torch.tensor([[0, 1, 7], [1, 2, 3]])} if loss is over_edges else {}
    first, second = run.step(table(bad=[4, 5]) | links), run.step(table(bad=[2, 3]) | links)
    for incident in (first, second):
        assert (incident.action, incident.dropped_samples) == ("skipped", ())
        # With three rows in a group of two it raises, which says less.
        assert incident.culprits[0].rows_are_samples is (None if policy and loss is in_groups else False)
        assert "needs_partial" not in incident.reason_codes
    assert (second.replays == 1) == (policy is None or loss is over_edges)


@pytest.mark.parametrize("count", [5, 6, 16])
def test_one_row_with_a_part_of_its_own_is_noticed_wherever_it_is(count):
    for row in range(2, min(count, 6)):

        def against_a_reference(model, batch, row=row):
            return (model(batch["x"]) - model(batch["x"][row, None]) - batch["y"]).square().mean()

        incident = Run(net(), against_a_reference).step(table(count, [1]))
        assert (incident.action, incident.culprits[0].rows_are_samples) == (
            "skipped",
            False if row < count - 1 else None,
        ), row


def test_a_skip_says_what_would_have_saved_it():
    run = Run(net(), regression, None)
    first, second, hopeless = (run.step(table(bad=rows)) for rows in ([3], [5], range(8)))
    for incident in (first, second):
        assert incident.action == "skipped" and TO_ADD in incident.reason
        assert (incident.culprits[0].bad_column, incident.culprits[0].rows_are_samples) == (1, True)
    assert (first.replays, second.replays) == (3, 1)
    assert "needs_partial" not in hopeless.reason_codes


@pytest.mark.parametrize(
    ("loss", "more", "code", "names"),
    [
        (lambda model, batch: model(batch["x"]).view(8).sum(), {}, "raised_on_changed_batch", ""),
        (lambda model, batch: model(batch["x"]).sum() / batch["size"], {"size": 8}, "stale_row_total", ""),
        (
            lambda model, batch: batch.update(seen=object()) or regression(model, batch),
            {},
            "batch_is_fixed",
            "writes to `batch`",
        ),
    ],
)
def test_steps_that_cannot_do_without_a_row(loss, more, code, names):
    incident = Run(net(), loss).step(table(bad=[3]) | more)
    assert incident.action == "skipped" and code in incident.reason_codes, incident.reason
    assert names in incident.reason


def test_a_batch_with_no_row_left_is_skipped():
    run = Run(net(), regression)
    run.step(table(bad=[1]))
    incident = run.step(table(bad=range(8)))
    assert (incident.action, incident.dropped_samples) == ("skipped", ())
    assert "no_rows_left" in incident.reason_codes


def test_an_outlier_is_refused_before_and_after_the_input_is_known():
    run, huge = Run(net(), regression), table(bad=[1])
    huge["y"][2] = 1e7
    run.step(table())
    incidents = [run.step(batch) for batch in (huge, table(bad=[1]), huge)]
    assert [(each.action, len(each.dropped_samples)) for each in incidents] == [
        ("skipped", 0),
        ("repaired", 1),
        ("skipped", 0),
    ]
    assert "outlier" in incidents[2].reason_codes and incidents[2].culprits


def test_an_error_that_the_drop_causes_costs_a_step_and_any_other_passes_through():
    def loss(model, batch):
        assert len(batch["x"]) > 5, "too few"
        assert (batch["y"] < 100).all(), "a label is off"
        return regression(model, batch)

    run, off = Run(net(), loss), table(bad=[1])
    off["y"][0] = 500
    assert run.step(table(bad=[1])).action == "repaired"
    incident = run.step(table(bad=[1, 2, 3]))
    assert incident.action == "skipped" and "raised_on_changed_batch" in incident.reason_codes
    assert "too few" in incident.reason
    with pytest.raises(AssertionError, match="a label is off"):
        run.step(off)


def test_a_fault_that_a_nan_hides_from_the_trace_is_found_too():
    run, batch = Run(net(), lambda model, batch: regression(model, batch | {"y": batch["y"].rsqrt()})), table(bad=[0])
    batch["y"] = batch["y"].abs()
    run.step(batch)
    batch["y"][6] = 0
    incident = run.assert_drops(batch, [0, 6], without(batch, [0, 6]))
    assert [(each.input or each.op, each.rule) for each in incident.culprits] == [
        ("batch['x']", "samples"),
        ("rsqrt", "samples"),
    ]


def test_the_budget_halts_a_run_that_loses_too_many():
    run = Run(net(), regression, PARTIAL | {"samples": {"max_share": 0.2, "window": 10}})
    for _ in range(25):
        assert run.step(table(10, [0, 1])).action == "repaired"
    with pytest.raises(TrainingHalted, match=r"21 samples were bad in the last 10 steps.*samples\.max_share"):
        run.step(table(10, [0, 1, 2]))
    assert run.optimizer.skipped


X = Y = None


def test_each_way_in_which_a_closure_holds_its_batch(monkeypatch):
    model, batch, latest = net(), table(bad=[3]), torch.zeros(8)
    x, y = batch.values()
    monkeypatch.setitem(globals(), "X", x)
    monkeypatch.setitem(globals(), "Y", y)

    def given(x, y):
        model.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    def keeps_its_output():
        nonlocal latest
        latest = model(x).detach()
        return given(x, y)

    def moves_its_input():
        nonlocal x
        x = x.float()
        return given(x, y)

    def outcome(closure):
        optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.0), model, PARTIAL)
        optimizer.step(closure)
        return optimizer.incidents[0]

    expected = plain_gradient(model, lambda: regression(model, without(batch, [3])))
    for closure in (lambda: given(X, Y), lambda x=x, y=y: given(x, y), partial(given, x, y=y), keeps_its_output):
        assert (incident := outcome(closure)).dropped_samples == ((0, 3),), (closure, incident.reason)
        torch.testing.assert_close(flat_gradient(model), expected)
    assert x is X is batch["x"] and len(latest) == 7
    assert "writes to `x`" in outcome(moves_its_input).reason
    model.held = Pair(x, y)
    assert "batch_not_visible" in outcome(lambda: given(*model.held)).reason_codes


@pytest.mark.parametrize(
    ("more", "drops"),
    [
        (lambda out, y, other, labels: (out[:, None] - other).square().logsumexp(1).mean(), False),
        (lambda out, y, other, labels: ((out[:, None] - other).softmax(1) @ labels - y).square().mean(), False),
        (lambda out, y, other, labels: ((out - other) * labels).square().mean(), True),
        (lambda out, y, other, labels: 0.0, True),
    ],
    ids=["prototypes", "prototypes with labels", "more columns", "unused"],
)
def test_a_closures_second_set_of_the_same_length_keeps_its_rows(more, drops):
    model, (x, y), (other, labels) = net(), table(bad=[3]).values(), torch.randn(2, 8)

    def step(x, y, other, labels):
        model.zero_grad()
        out = model(x)
        (loss := F.mse_loss(out, y) + more(out, y, other, labels)).backward()
        return loss

    step(*without({"x": x, "y": y, "other": other, "labels": labels}, [3]).values())
    expected, optimizer = (
        flat_gradient(model),
        GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model, PARTIAL),
    )
    optimizer.step(lambda: step(x, y, other, labels))
    (incident,) = optimizer.incidents
    if drops:
        assert incident.dropped_samples == ((0, 3),), incident.reason
        torch.testing.assert_close(flat_gradient(model), expected)
    else:
        assert incident.action == "skipped" and "unpaired_row_sets" in incident.reason_codes, incident.reason
