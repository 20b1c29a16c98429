"""Two real gloo processes. `ranks_script.py` has the scenarios, which share one launch because that is slow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).with_name("ranks_script.py")
STRATEGIES = ["ddp", "ddp, accumulating", "ddp, bucket views", "ddp, unused parameters", "ddp, immaterial"]
STRATEGIES += ["ddp, first step", "ddp, static graph", "ddp, immaterial beside a collective", "ddp, manual"]
STRATEGIES += ["ddp, plain loop", "fsdp", "fsdp, accumulating", "fsdp, immaterial"]
ERRORS = ["in a replay", "in the trace", "in the trace, fsdp", "between replays", "after the replays"]


def launch(folder, how):
    environment = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[1]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, SCRIPT, how], cwd=folder, env=environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, "subprocess")
    return folder


def on_both_ranks(folder, name):
    """Also checks what must hold in every scenario."""
    first, second = (torch.load(folder / f"{name} on {rank}.pt", weights_only=False) for rank in range(2))
    for seen in (first, second):
        torch.testing.assert_close(seen["guarded"], seen["by hand"])
    trained = [name for name in first["guarded"]["weights"] if name.endswith(("weight", "bias"))]
    assert all(first["guarded"]["weights"][name].equal(second["guarded"]["weights"][name]) for name in trained)
    assert (first["incidents"], first["swaps"]) == (second["incidents"], second["swaps"])
    return first


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_fault_on_one_rank(folder, name):
    seen = on_both_ranks(folder, name)
    repaired, skipped = seen["incidents"]
    rank = int("collective" not in name)  # an all_reduce brings the fault to both
    assert (repaired.action, repaired.rank, repaired.culprits[0].op) == (
        "repaired",
        rank,
        "sqrt" if "imm" in name else "log",
    )
    assert (skipped.action, skipped.rank, skipped.culprits[0].phase) == ("skipped", rank, "input")
    assert max(repaired.replays, skipped.replays) <= 4 + ("immaterial" in name)
    assert [swap.mended_steps for swap in seen["swaps"]] == [2]


def test_optimizers_that_take_turns(folder):
    assert [(each.action, each.rank) for each in on_both_ranks(folder, "ddp, toggling")["incidents"]] == [
        ("repaired", 1)
    ]


@pytest.mark.parametrize(("name", "action"), [("on one rank", "repaired"), ("that one rank reads", "skipped")])
def test_what_one_rank_counts_decides_nothing_alone(folder, name, action):
    assert [each.action for each in on_both_ranks(folder, f"a counter {name}")["incidents"]] == [action]


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_on_one_rank_costs_the_step_on_all(folder, name):
    (incident,) = on_both_ranks(folder, f"error {name}")["incidents"]
    assert incident.action == "skipped"
    assert "the replay failed on rank 1" in incident.reason


@pytest.mark.parametrize("function", ["__init__", "_end_passes", "end"])
@pytest.mark.parametrize("loop", ["automatic", "manual", "closure", "plain"])
def test_a_guard_that_stands_aside_on_one_rank_does_so_on_all(folder, loop, function):
    (warning,) = on_both_ranks(folder, f"{loop} fails in {function}")["warnings"]
    assert "the guard of another rank has stood aside" in warning


@pytest.mark.parametrize(
    "name",
    [
        *(f"{loop} fails at the start" for loop in ("automatic", "manual", "closure", "plain")),
        *("fails before the start", "fails after the last vote", "fails before a checkpoint", "fails under fsdp"),
    ],
)
def test_no_rank_waits_for_a_guard_that_has_failed_between_steps(folder, name):
    (warning,) = on_both_ranks(folder, name)["warnings"]
    assert "stands aside from here on" in warning


@pytest.mark.parametrize("name", ["rollback", "rollback, fsdp"])
def test_rollback(folder, name):
    assert [(each.step, each.action) for each in on_both_ranks(folder, name)["incidents"]] == [(3, "rolled_back")]


def test_all_ranks_go_back_to_before_an_onset_that_one_has_seen(folder):
    (incident,) = on_both_ranks(folder, "divergence")["incidents"]
    assert (incident.action, incident.cause, incident.onset) == ("rolled_back", "divergence", 4)
    assert "before step 3 is restored" in incident.reason


def test_a_healthy_or_mended_step_adds_one_collective(folder):
    assert torch.load(folder / "collectives on 0.pt") == [1, 1, 1, 1]


def test_spawn_hands_the_incidents_back(tmp_path):
    printed = launch(tmp_path, "spawn").stderr
    seen = torch.load(tmp_path / "spawn.pt", weights_only=False)
    torch.testing.assert_close(seen["guarded"], seen["by hand"])
    assert [(each.action, each.rank) for each in seen["incidents"]] == [("repaired", 1), ("skipped", 1)]
    assert printed.count("GradGuard repaired step 1") == 1
    assert len((tmp_path / "gradguard_logs/incidents.jsonl").read_text().splitlines()) == 2
