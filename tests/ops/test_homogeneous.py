import inspect

import pytest
import torch
from kornia.geometry import conversions as kornia
from torch.testing import assert_close

from gradguard.ops import convert_points_from_homogeneous
from gradguard.ops.homogeneous import from_homogeneous_in_torch


@pytest.mark.parametrize("copies", [1, 7])
def test_by_hand(device, outcome, copies):
    points = torch.tensor([[1, 0, z] for z in [4, 6, 0, -3, 1e-9]]).repeat(copies, 1)
    scale = torch.tensor([1 / 4, 1 / 6, 1, -1 / 3, 1]).repeat(copies)
    z_gradient = torch.tensor([-1 / 16, -1 / 36, 0, -1 / 9, 0]).repeat(copies)
    expected = [torch.stack([scale, 0 * scale], 1), torch.stack([scale, scale, z_gradient], 1)]
    for function in (convert_points_from_homogeneous, lambda points: from_homogeneous_in_torch(points, 1e-8)):
        assert_close(outcome(function, points, cotangent=1), expected)


@pytest.mark.parametrize("shape", [(1, 3), (9, 3), (2, 17, 4), (12_301, 3), (5, 1), (5, 2), (5, 7)])
@pytest.mark.parametrize("eps", [1e-8, 0.5])
def test_agrees_with_kornia(device, outcome, three_threads, shape, eps):
    points = torch.randn(shape).double()
    expected = outcome(lambda points: kornia.convert_points_from_homogeneous(points, eps), points)
    assert_close(outcome(lambda points: convert_points_from_homogeneous(points, eps=eps), points), expected)


def test_a_small_depth_is_not_biased(device, outcome):
    result, gradient = outcome(convert_points_from_homogeneous, torch.tensor([[1, 0, 2.0**-26]]), cotangent=1)
    assert result[0, 0] == 2.0**26
    assert gradient[0, 2] == -(2.0**52)


def test_the_signature_and_the_shape_rule_are_kornias():
    ours, theirs = convert_points_from_homogeneous, kornia.convert_points_from_homogeneous
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
    with pytest.raises(ValueError, match=r"points of shape \(\*, N, D\), got \(3,\)"):
        ours(torch.ones(3))
