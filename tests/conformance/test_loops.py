"""What every loop must do, on every device."""

import itertools
import warnings

import pytest
import torch
from harness import ShuffledSums, reversed_by, unseen
from tasks import batches

import gradguard
from conformance import huggingface_loop  # noqa: F401
from conformance.loops import LOOPS, Job, Net
from gradguard import GuardWarning
from gradguard.checks import scan
from gradguard.diagnosis.graph import NodeIndex
from gradguard.outputs import log_folder
from gradguard.repair import confirmation
from gradguard.state.step_record import ModelState


@pytest.fixture(params=LOOPS)
def train(request, device):
    def train(kinds, guarded=True, leave_out=(), **options):
        steps = [batch for index, batch in enumerate(batches(kinds)) if index not in leave_out]
        job = Job(Net(by_hand=not guarded, **options), steps, device, guarded)
        LOOPS[request.param](job)
        return job

    train.loses = LOOPS[request.param].loses
    return train


def a_repair(train, sequel="."):
    """The kinds of batch that lead up to a first repair in this loop, and its actions on them."""
    lost = [(step, "skipped") for step in range(1, train.loses + 1)]
    return f".{'r' * train.loses}r{sequel}", [*lost, (train.loses + 1, "repaired")]


def assert_as_by_hand(train, job, kinds, **options):
    """The run by hand never sees the steps that the guard says it skipped."""
    lost = [step for step, action in job.actions() if action == "skipped"]
    torch.testing.assert_close(job.state(), train(kinds, guarded=False, leave_out=lost, **options).state())


def streams(device):
    return torch.rand(2), torch.rand(2, device=device).cpu()


def test_a_healthy_run_is_bit_identical(train, device):
    job = train("....", dropout=0.3)
    guarded = job.state(), streams(device)
    torch.testing.assert_close(guarded, (train("....", False, dropout=0.3).state(), streams(device)), rtol=0, atol=0)
    assert job.guard.incidents == ()


def test_a_repair_equals_the_fix_by_hand(train, device):
    kinds, actions = a_repair(train, ".r.")
    dropout = 0.0 if train.loses else 0.3  # a lost step has drawn its masks
    job, lost = train(kinds, dropout=dropout), range(1, train.loses + 1)
    guarded = job.state(), streams(device)
    torch.testing.assert_close(guarded, (train(kinds, False, lost, dropout=dropout).state(), streams(device)))
    assert (job.actions(), job.guard.incidents[-1].fidelity) == (actions, "exact")
    assert [(swap.site.op, swap.mended_steps) for swap in job.guard.swaps] == [("log", 2)]


def test_a_skip_leaves_no_trace(train):
    job = train("x..x.")
    torch.testing.assert_close(job.state(), train("x..x.", False, leave_out=(0, 3)).state(), rtol=0, atol=0)
    assert job.actions() == [(0, "skipped"), (3, "skipped")]


def test_sums_in_another_order_do_not_prevent_a_repair(train):
    kinds, actions = a_repair(train)
    job = train(kinds, between=ShuffledSums.apply)
    assert job.actions() == actions
    assert_as_by_hand(train, job, kinds, between=ShuffledSums.apply)


@pytest.mark.parametrize("start", [1, 10_000], ids=["a quick schedule", "a slow one"])
def test_state_that_only_the_gradient_shows_is_never_called_repaired(train, start):
    if train.loses:
        pytest.skip("it takes no gradient from a replay")
    passes = unseen(itertools.count(start).__next__)
    job = train(".r.", between=lambda x: reversed_by(passes() / start, x))
    assert job.actions() == [(1, "skipped")]
    assert "other_gradient" in job.guard.incidents[0].reason_codes


BREAKAGES = {
    "the scan": (scan, ["scan_with_sizes", "all_finite"], "repaired"),
    "the record": (ModelState, ["snapshot"], "skipped"),
    "the trace": (NodeIndex, ["add"], "skipped"),
    "the verifier": (confirmation, ["verify"], "skipped"),
    "the report": (log_folder, ["create"], "repaired"),
}


@pytest.mark.parametrize(("owner", "names", "action"), BREAKAGES.values(), ids=BREAKAGES)
def test_an_error_in_the_guard_costs_at_most_the_bad_step(train, monkeypatch, owner, names, action):
    def broken(*_, **__):
        raise MemoryError("on purpose")

    if train.loses and owner in (ModelState, confirmation):
        pytest.skip("only a replay needs it")
    kinds, actions = a_repair(train)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True, action="always") as warned:
        for name in names:
            patch.setattr(owner, name, broken)
        job = train(kinds)
    # With no replay, a fault cannot be told from an overflow of the loss scale.
    is_withheld = owner is ModelState and "withheld" in job.guard.summary()
    assert job.actions() == ([] if is_withheld else [*actions[:-1], (actions[-1][0], action)])
    assert (
        is_withheld
        or any(each.category is GuardWarning for each in warned)
        or "on purpose" in job.guard.incidents[0].reason
    )
    if owner is ModelState:  # with no record, the skipped batch stays in the statistics
        assert all(each.isfinite().all() for each in job.state())
    else:
        assert_as_by_hand(train, job, kinds)


def test_a_reproducer_runs_through_the_same_driver(device):
    job = Job(Net(), batches(".r"), device, guarded=True)
    LOOPS["closures"](job)
    (incident,) = job.guard.incidents

    def replayed(net):
        return gradguard.replay(incident.reproducer, net, lambda net, variables: net(**variables["batch"]))

    again = replayed(Net()).incident
    assert (again.culprits[0].place, again.reason) == (incident.place, incident.reason)
    assert replayed(Net(by_hand=True)).gradient_matches
