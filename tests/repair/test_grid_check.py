"""Grids on which torch's own backward can segfault, so they are tried in another process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import INF, NAN, Guarded
from torch import nn

from gradguard import ops


class Warp(nn.Module):
    def __init__(self, learns):
        super().__init__()
        torch.manual_seed(0)
        self.image = nn.Parameter(torch.randn(2, 2, 5, 5), requires_grad="image" in learns)
        self.grid = nn.Parameter(torch.rand(2, 4, 4, 2) * 2 - 1, requires_grad="grid" in learns)
        self.bad = torch.zeros(2, 4, 4, 2, dtype=torch.bool)
        self.bad[1, 2, 3, 0] = True

    def loss(self, value, padding, discarded, sample=F.grid_sample):
        sampled = sample(self.image, self.grid.masked_fill(self.bad, value), padding_mode=padding, align_corners=False)
        return (sampled.masked_fill(self.bad.any(-1)[:, None], 0) if discarded else sampled).square().sum()


def outcome_of(value, padding, discarded, learns):
    model = Warp(learns)
    guarded = Guarded(model)
    outcomes = [guarded.step(lambda: model.loss(value, padding, discarded, F.grid_sample)) for _ in range(2)]
    model.zero_grad()
    (model.loss(0.0, padding, True) if discarded else model.loss(value, padding, False, ops.grid_sample)).backward()
    expected = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])
    for each in outcomes:
        assert each.gradient is None or torch.allclose(each.gradient, expected, atol=1e-5)
    return [each.incident and each.incident.action for each in outcomes], outcomes[0].incident.culprits[-1].op


CASES = {
    f"{value} under {padding}, {'discarded' if discarded else 'live'}, learning {learns}": (
        value,
        padding,
        discarded,
        learns,
    )
    for value, padding in [(NAN, "border"), (NAN, "reflection"), (INF, "reflection"), (-INF, "reflection")]
    for discarded in (True, False)
    for learns in ("image", "grid", "image and grid")
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    folder = tmp_path_factory.mktemp("grids")
    done = subprocess.run([sys.executable, __file__], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_bad_grid(outcomes, name):
    value, _, discarded, _ = CASES[name]
    is_a_real_fault = value is NAN and not discarded
    assert outcomes[name] == [["skipped"] * 2 if is_a_real_fault else ["repaired", None], "grid_sample"]


@pytest.mark.parametrize(("value", "padding"), [(0.3, "border"), (INF, "border"), (7.0, "reflection"), (9.0, "zeros")])
def test_every_other_call_is_torchs_own(value, padding):
    model, nodes = Warp("image and grid"), []

    def sample(*args, **kwargs):
        sampled = F.grid_sample(*args, **kwargs)
        nodes.append(sampled.grad_fn.name())
        return sampled

    assert Guarded(model).step(lambda: model.loss(value, padding, False, sample)).incident is None
    assert nodes == ["GridSampler2DBackward0"]


def test_it_can_be_turned_off():
    plain, seen, model = torch.grid_sampler, [], Warp("image")
    for preinstall in ([], ["grid_sample"]):
        guarded = Guarded(model, {"repair": {"preinstall": preinstall}})
        guarded.step(lambda: seen.append(torch.grid_sampler is plain) or model.image.sum())
    assert (seen, torch.grid_sampler) == ([True, False], plain)


if __name__ == "__main__":
    print(json.dumps({name: outcome_of(*case) for name, case in CASES.items()}))
