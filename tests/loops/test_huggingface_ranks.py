"""Two real gloo processes. `huggingface_ranks_script.py` has the scenarios."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loops.huggingface_jobs import llama

import gradguard

SCRIPT = Path(__file__).with_name("huggingface_ranks_script.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT, *["--sweep"] * pytestconfig.getoption("--sweep")]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr.decode()[-6000:]
    return folder


def seen_on(rank, folder, name):
    return torch.load(folder / f"{name} on {rank}.pt", weights_only=False)


@pytest.mark.parametrize("name", ["ddp", "ddp, checkpointing", "ddp, sft", "fsdp"])
def test_a_fault_on_one_rank(folder, name, sweep):
    if name in ("ddp, sft", "fsdp") and not sweep:
        pytest.skip("its libraries are slow to load: pass --sweep")
    first, second = (seen_on(rank, folder, name) for rank in range(2))
    for seen in (first, second):
        torch.testing.assert_close(seen["guarded"], seen["by hand"], rtol=1e-4, atol=1e-6)
    assert (first["incidents"], first["swaps"]) == (second["incidents"], second["swaps"])
    assert [(each.step, each.action, each.rank) for each in first["incidents"]] == [
        (1, "repaired", 1),
        (2, "skipped", 1),
    ]
    assert [swap.mended_steps for swap in first["swaps"]] == [2]


@pytest.mark.parametrize("when", ["at the start", "in a step", "before a checkpoint", "after the last vote"])
def test_a_guard_that_stands_aside_on_one_rank_does_so_on_all(folder, when):
    for seen in (seen_on(rank, folder, f"fails {when}") for rank in range(2)):
        torch.testing.assert_close(seen["guarded"], seen["by hand"], rtol=0, atol=0)
        (warning,) = seen["warnings"]
        assert "stands aside from here on" in warning


def test_items_are_counted_again_on_all_ranks_when_one_drops_a_sample(folder):
    for seen in (seen_on(rank, folder, "ddp, samples") for rank in range(2)):
        assert [(each.step, each.fidelity) for each in seen["incidents"]] == [(1, "partial"), (2, "partial")]
        torch.testing.assert_close(seen["guarded"], seen["by hand"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("name", "verdict"), [("ddp", "all ranks' average"), ("ddp, checkpointing", "equals the")])
def test_one_process_replays_a_ranks_step(folder, name, verdict):
    """The trainer has DDP look for unused parameters unless it checkpoints."""
    reproducer = seen_on(0, folder, name)["incidents"][0].reproducer
    assert gradguard.replay(reproducer, llama()).reproduced
    assert verdict in str(gradguard.replay(reproducer, llama(by_hand=True)))
