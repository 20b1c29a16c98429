"""The demo and the examples: real data and a real library, with no injected fault."""

import importlib
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import stereo_depth
import torch
from PIL import Image

from gradguard import GradGuard

pytestmark = pytest.mark.filterwarnings("ignore:Default grid_sample")


def weights_after(module, loader, *callbacks):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(callbacks=list(callbacks), accelerator="cpu", max_epochs=1, logger=False, **quiet).fit(module, loader)
    return module.state_dict()


def is_finite(weights):
    return all(value.isfinite().all() for value in weights.values())


def test_the_demo(tmp_path):
    command = [Path(sys.executable).with_name("gradguard"), "demo", "--log-dir", tmp_path / "a folder"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = {line[:16].strip(): line[16:].replace("dB", "").split() for line in output.splitlines()}
    assert rows["unguarded"][0] == "NaN"
    assert float(rows["skip bad steps"][0]) < 16 and float(rows["nan_to_num"][0]) < 16
    assert float(rows["fixed by hand"][0]) > 30
    assert float(rows["GradGuard"][1]) < 1e-6
    assert Image.open(tmp_path / "a folder/demo.png").width > 6 * 256
    assert (tmp_path / "a folder/gradguard_logs/incidents.jsonl").exists()


def test_depth_labels_with_real_infinities():
    class ByHand(stereo_depth.DepthNetwork):
        def loss(self, predicted, disparity):
            known = disparity.isfinite()
            return ((predicted[known] - disparity[known]) ** 2).mean()

    guard, crops = GradGuard(), stereo_depth.crops(steps=30)
    assert not is_finite(weights_after(stereo_depth.DepthNetwork(), crops))
    torch.testing.assert_close(weights_after(stereo_depth.DepthNetwork(), crops, guard), weights_after(ByHand(), crops))
    (incident,) = guard.incidents
    assert (incident.fidelity, incident.culprits[0].input) == ("exact", "['disparity']")
    assert incident.culprits[1].expression == "(predicted - disparity) ** 2"


def divide_by_hand(points):
    z = points[..., -1:]
    far = z.abs() > 1e-8
    return torch.where(far, torch.tensor(1.0) / torch.where(far, z, 1.0), 1.0) * points[..., :-1]


@pytest.mark.parametrize("name", ["ON_THE_HORIZON", "START"])
def test_a_homography_through_kornia(name, old_kornia, monkeypatch):
    homography = importlib.reload(importlib.import_module("homography"))
    start = getattr(homography, name)
    guard, photographs = GradGuard(), homography.photographs(steps=100)
    unguarded = weights_after(homography.Alignment(start), photographs)
    guarded = weights_after(homography.Alignment(start), photographs, guard)
    monkeypatch.setattr(old_kornia.geometry.linalg, "convert_points_from_homogeneous", divide_by_hand)
    torch.testing.assert_close(guarded, weights_after(homography.Alignment(start), photographs))

    if start is homography.START and is_finite(unguarded):
        assert not guard.incidents
        pytest.skip("with this machine's rounding, the horizon misses every pixel")
    (incident,) = guard.incidents
    culprit = incident.culprits[0]
    assert not is_finite(unguarded)
    assert (incident.step == 0) == (start is homography.ON_THE_HORIZON)
    assert (incident.fidelity, Path(culprit.file).name, culprit.line) == ("exact", "conversions.py", 99)
    assert (culprit.module, culprit.stack[-1].file) == ("warper", homography.__file__)
