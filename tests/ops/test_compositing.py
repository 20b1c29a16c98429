import random
from functools import partial
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

from gradguard import ops
from gradguard.ops.compositing import composite_in_torch

every_blend = pytest.mark.parametrize("blend", ["alpha_composite", "norm_weighted_sum", "weighted_sum"])


def kernel_and_twin(blend):
    return getattr(ops, blend), lambda indices, alphas, features: composite_in_torch(alphas, features, indices, blend)


def by_definition(blend, indices, alphas, features):
    """Back to front with the `over` operator, and one-hot products in place of indexing."""
    one_hot = (indices[..., None] == torch.arange(features.shape[1])).to(features.dtype)
    colours, alphas = torch.einsum("nkhwp,cp->knchw", one_hot, features), (alphas * (indices >= 0)).transpose(0, 1)
    image = 0
    for colour, alpha in zip(colours.flip(0), alphas.flip(0)[:, :, None], strict=True):
        image = alpha * colour + ((1 - alpha) * image if blend == "alpha_composite" else image)
    return image / alphas.sum(0)[:, None].clamp(min=1e-4) if blend == "norm_weighted_sum" else image


def column(values, pixels):
    """The same layers over each pixel. On the CPU, a single pixel takes the path that a CUDA thread takes."""
    return torch.tensor(values).view(1, -1, 1, 1).repeat(1, 1, 1, pixels)


@pytest.mark.parametrize("pixels", [1, 11])
@pytest.mark.parametrize(
    ("blend", "alphas", "value", "alpha_gradient", "feature_gradient"),
    [
        ("alpha_composite", [1, 0.5, 0.5], 1, [-0.75, 0, 0], [1, 0, 0]),
        ("alpha_composite", [0.5, 1, 1], 1.5, [-1, -0.5, 0], [0.5, 0.5, 0]),
        ("weighted_sum", [1, 0.5, 0.5], 3.5, [1, 2, 3], [1, 0.5, 0.5]),
        ("norm_weighted_sum", [1, 0.5, 0.5], 1.75, [-0.375, 0.125, 0.625], [0.5, 0.25, 0.25]),
        ("norm_weighted_sum", [0, 0, 5e-5], 1.5, [1e4, 2e4, 3e4], [0, 0, 0.5]),
    ],
)
def test_by_hand(device, outcome, pixels, blend, alphas, value, alpha_gradient, feature_gradient):
    inputs = column([0, 1, 2], pixels), column(alphas, pixels), torch.tensor([[1.0, 2, 3]])
    expected = [column([value], pixels), column(alpha_gradient, pixels), torch.tensor([feature_gradient]) * pixels]
    for function in kernel_and_twin(blend):
        assert_close(outcome(function, *inputs, cotangent=1), [each.float() for each in expected])


@every_blend
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_random_scenes_agree_with_the_definition(device, outcome, blend, index_dtype):
    draw = random.Random(0).choice
    for _ in range(25):
        shape, points = (draw([1, 2]), draw([1, 2, 7]), draw([1, 3, 17]), draw([1, 5, 31])), draw([1, 9, 70])
        indices = torch.randint(-points // 3, points, shape, dtype=index_dtype)
        alphas, features = (torch.rand(shape) * 1.4 - 0.2).clamp(0, 1), torch.randn(draw([1, 3, 4, 9]), points)
        expected = outcome(partial(by_definition, blend), indices, alphas.double(), features.double())
        for function in kernel_and_twin(blend):
            assert_close(outcome(function, indices, alphas.double(), features.double()), expected)
            found = outcome(function, indices, alphas, features)
            assert_close(found, expected, atol=1e-3, rtol=1e-3, check_dtype=False)


@every_blend
def test_threads_share_the_work(device, outcome, three_threads, blend):
    indices = torch.randint(-1, 20, (2, 9, 41, 37))
    inputs = indices, torch.rand(indices.shape).double(), torch.randn(5, 20).double()
    assert_close(outcome(getattr(ops, blend), *inputs), outcome(partial(by_definition, blend), *inputs))


@every_blend
@pytest.mark.parametrize("pixels", [1, 11])
def test_skipped_layers_are_inert(device, outcome, blend, pixels):
    indices, features = column([-1, 1, -(2**40), 2], pixels), torch.tensor([[nan, 2, 3]])
    for function in kernel_and_twin(blend):
        expected = outcome(function, indices, column([0, 0.5, 0, 0.25], pixels), features.nan_to_num())
        assert_close(outcome(function, indices, column([nan, 0.5, inf, 0.25], pixels), features), expected)
        empty = outcome(function, column([-1, -1], pixels), column([nan, 1], pixels), features, cotangent=nan)
        assert all((each == 0).all() for each in empty)


@every_blend
@pytest.mark.parametrize("pixels", [1, 300])
@pytest.mark.parametrize("index", [3, 2**32, 2**63 - 1])
def test_an_index_past_the_features(device, blend, pixels, index):
    indices = column([0, 2], pixels)
    indices[0, 1, 0, -1] = index
    with pytest.raises(IndexError, match=f"index {index}, but features has 3 points"):
        getattr(ops, blend)(indices, torch.rand(indices.shape), torch.rand(2, 3))


def test_the_twin_refuses_an_index_past_the_features():
    with pytest.raises(IndexError):
        composite_in_torch(column([0.5], 1), torch.rand(2, 3), column([3], 1), "weighted_sum")


@every_blend
@pytest.mark.parametrize(("layers", "points"), [(0, 3), (2, 0)])
def test_no_layers_or_no_points(device, outcome, blend, layers, points):
    indices = torch.full((1, layers, 4, 4), -1)
    expected = [torch.zeros(1, 2, 4, 4), torch.zeros(indices.shape), torch.zeros(2, points)]
    for function in kernel_and_twin(blend):
        assert_close(outcome(function, indices, torch.rand(indices.shape), torch.rand(2, points)), expected)


def test_wrong_arguments_are_named():
    indices, alphas, features = torch.zeros(1, 2, 3, 4).long(), torch.zeros(1, 2, 3, 4), torch.zeros(3, 5)
    with pytest.raises(ValueError, match=r"alphas of shape \(1, 2, 3, 4\), got \(1, 2, 4, 3\)"):
        ops.alpha_composite(indices, alphas.mT, features)
    with pytest.raises(ValueError, match=r"indices of shape \(N, K, H, W\), got \(2, 3, 4\)"):
        ops.alpha_composite(indices[0], alphas[0], features)
    with pytest.raises(ValueError, match=r"features of shape \(C, P\), got \(5,\)"):
        ops.weighted_sum(indices, alphas, features[0])
    with pytest.raises(TypeError, match=r"int32 or int64, got torch\.int16"):
        ops.weighted_sum(indices.short(), alphas, features)
    with pytest.raises(ValueError, match="features on meta"):
        ops.weighted_sum(indices, alphas, features.to("meta"))
