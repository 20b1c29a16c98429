"""Two real gloo processes. `two_ranks.py` has the scenarios, which share one launch because that is slow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("two_ranks"), Path(__file__).with_name("two_ranks.py")
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr.decode()[-6000:]
    first, second = (torch.load(folder / f"rank {rank}.pt", weights_only=False) for rank in range(2))
    for name in first:
        assert first[name]["incidents"] == second[name]["incidents"]
        torch.testing.assert_close(first[name]["guarded"], second[name]["guarded"], rtol=0, atol=0)
        indices = [index for each in first[name]["incidents"] for index in each.culprits[0].dataset_indices]
        assert indices == first[name]["bad"], name
    return first


@pytest.mark.parametrize("name", ["shuffled", "in order", "accumulating", "sharded"])
def test_bad_samples_on_one_rank(seen, name):
    torch.testing.assert_close(seen[name]["guarded"], seen[name]["by hand"])
    assert [(each.rank, each.dropped_samples, bool(each.path)) for each in seen[name]["incidents"]] == [
        (1, ((0, 1),), True),
        (1, ((0, 2), (0, 3)), False),
    ]


def test_bad_samples_on_both_are_listed_rank_by_rank(seen):
    torch.testing.assert_close(seen["both ranks"]["guarded"], seen["both ranks"]["by hand"])
    assert [each.dropped_samples for each in seen["both ranks"]["incidents"]] == [((0, 2), (0, 1)), ((0, 1), (0, 2))]


def test_a_skip_names_the_line_to_add(seen):
    incidents = seen["default policy"]["incidents"]
    assert [(each.action, "needs_partial" in each.reason_codes) for each in incidents] == [("skipped", True)] * 2


def test_ranks_that_exchange_rows_skip(seen):
    (incident,) = seen["shared negatives"]["incidents"]
    assert incident.action == "skipped" and "ranks_need_equal_batches" in incident.reason_codes
