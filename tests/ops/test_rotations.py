import inspect
from math import nan, pi

import numpy as np
import pytest
import torch
from kornia.geometry import conversions as kornia
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from gradguard import ops
from gradguard.ops.rotations import ROTATE

FORMS = ["axis_angle", "quaternion", "rotation_matrix"]
NAMES = [f"{source}_to_{result}" for source in FORMS for result in FORMS if source != result]
# Zero, both sides of each switch to a series, and the approach to the half turn.
ANGLES = [0, 1e-30, 1e-12, 1e-6, 1e-3, 0.2003, 0.2004, 0.4999, 0.5001, 1, 2, 2.5, pi - 1e-2, pi - 1e-5]

every_conversion = pytest.mark.parametrize("name", NAMES)


def kernel_and_twin(name):
    return getattr(ops, name), lambda rotations: ROTATE.twin(rotations, name)


def rotations_by(angles):
    axes = np.concatenate([np.eye(3), -np.eye(3), np.random.default_rng(0).normal(size=(5, 3))])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    return Rotation.from_rotvec(np.concatenate([axes * angle for angle in angles]))


def in_form(form, rotations):
    if form == "quaternion":
        return torch.tensor(rotations.as_quat(scalar_first=True))
    return torch.tensor(rotations.as_rotvec() if form == "axis_angle" else rotations.as_matrix())


def inputs_for(name, rotations):
    return in_form(name.partition("_to_")[0], rotations)


@every_conversion
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 3e-15), (torch.float32, 1e-6)])
def test_values_agree_with_scipy(device, name, dtype, tolerance):
    rotations = rotations_by(ANGLES)
    expected = in_form(name.partition("_to_")[2], rotations)
    for function in kernel_and_twin(name):
        found = function(inputs_for(name, rotations).to(dtype)).double()
        if name == "rotation_matrix_to_quaternion":  # q and -q are one rotation
            found = found * (found * expected).sum(-1, keepdim=True).sign()
        assert_close(found, expected, atol=tolerance, rtol=0)
        assert_close(found[:44], expected[:44], atol=1e-40, rtol=100 * tolerance)  # tiny angles keep their digits


@every_conversion
def test_gradients_agree_with_finite_differences(device, outcome, name):
    source, step = inputs_for(name, rotations_by(ANGLES)), 1e-6
    for function in kernel_and_twin(name):
        cotangent = torch.randn_like(function(source))
        nudges = torch.eye(source[0].numel()).double().view(-1, *source.shape[1:]) * step
        changes = [
            ((function(source + each) - function(source - each)) * cotangent).flatten(1).sum(1) for each in nudges
        ]
        expected = torch.stack(changes, 1).view_as(source) / (2 * step)
        assert_close(outcome(function, source, cotangent=cotangent)[1], expected, atol=1e-8, rtol=0)
        assert_close(outcome(function, source.float(), cotangent=cotangent)[1], expected.float(), atol=1e-5, rtol=0)


@every_conversion
def test_one_row_at_a_time_agrees_with_the_twin_to_rounding(device, outcome, name):
    """On the CPU this takes the path that a CUDA thread takes."""
    kernel, twin = kernel_and_twin(name)
    for row in inputs_for(name, rotations_by([*ANGLES, pi]))[::2]:
        assert_close(outcome(kernel, row), outcome(twin, row), atol=1e-13, rtol=0)
        assert_close(outcome(kernel, row.float()), outcome(twin, row.float()), atol=1e-5, rtol=0)


@every_conversion
def test_agrees_with_kornia_on_any_input(device, outcome, three_threads, name):
    """Signs, long quaternions, angles past a turn, and matrices that are not rotations."""
    source = torch.randn(3, 4101, *inputs_for(name, rotations_by([1])).shape[1:]).double() * 3
    expected = outcome(getattr(kornia, name), source)
    for function in kernel_and_twin(name):
        assert_close(outcome(function, source), expected)
    assert list(inspect.signature(getattr(ops, name)).parameters) == list(
        inspect.signature(getattr(kornia, name)).parameters
    )


@pytest.mark.parametrize("name", NAMES[2:])
def test_the_half_turn_agrees_with_kornia(device, outcome, name):
    quaternions = torch.tensor([[0, 1, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1], [0, 0.6, 0, -0.8]]).double().repeat(3, 1)
    source = quaternions if name.startswith("quaternion") else kornia.quaternion_to_rotation_matrix(quaternions)
    for function in kernel_and_twin(name):
        assert_close(outcome(function, source), outcome(getattr(kornia, name), source))


@every_conversion
def test_second_derivatives_at_and_near_zero(name):
    source = inputs_for(name, rotations_by([0, 1e-9, 0.2, 0.5]))[::11].requires_grad_()
    assert torch.autograd.gradgradcheck(getattr(ops, name), source)


@pytest.mark.parametrize("angle", [30, 8000, 8300, 1e9])
def test_large_angles(device, angle):
    halves = torch.linspace(0.5, 0.51, 64).mul(angle).round()
    found = ops.axis_angle_to_quaternion(2 * halves[:, None] * torch.tensor([0, 1, 0]))
    assert_close(found[:, ::2], torch.stack([halves.double().cos(), halves.double().sin()], 1).float())


@pytest.mark.parametrize("name", NAMES[2:4])
def test_the_length_of_a_quaternion_does_not_matter(device, outcome, name):
    quaternions = torch.randn(20, 4)
    for function in kernel_and_twin(name):
        expected = outcome(function, quaternions)
        for length in (2.0**-100, 2.0**100):
            result, gradient = outcome(function, quaternions * length)
            assert_close([result, gradient * length], expected)
        result, gradient = outcome(function, torch.zeros(20, 4))
        assert_close([result, gradient], [function(torch.eye(4)[[0] * 20]), torch.zeros(20, 4)])


@every_conversion
def test_nan_stays_in_its_row_and_is_not_hidden(device, name):
    source = inputs_for(name, rotations_by([0, 0])).float()
    for function in kernel_and_twin(name):
        for place in range(source[0].numel()):
            spoiled = source.clone()
            spoiled.flatten(1)[3, place] = nan
            assert function(spoiled).flatten(1).isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("name", NAMES[4:])
def test_check_rotation(name):
    function, matrices = getattr(ops, name), inputs_for(name, rotations_by([1]))
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        assert_close(function(matrices.to(dtype), check_rotation=True), function(matrices.to(dtype)))
    with pytest.raises(ValueError, match="3 from the identity"):
        function(2 * matrices, check_rotation=True)
    with pytest.raises(ValueError, match="a reflection"):
        function(-matrices, check_rotation=True)


@every_conversion
def test_wrong_arguments_are_named(name):
    with pytest.raises(ValueError, match=rf"{name} expects input of shape \(\*, [34, ]+\), got \(3, 5\)"):
        getattr(ops, name)(torch.zeros(3, 5))
    with pytest.raises(TypeError, match=r"got torch\.int64"):
        getattr(ops, name)(torch.zeros(3, 3).long())
    with pytest.raises(TypeError, match="a tensor, got list"):
        getattr(ops, name)([0, 0, 1])
