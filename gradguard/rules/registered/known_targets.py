"""The registry entries that ship with gradguard: each target's import path, and its replacement's."""

from __future__ import annotations

from torch import Tensor

from gradguard import ops

_CONVERSIONS = (
    "convert_points_from_homogeneous",
    "axis_angle_to_quaternion",
    "axis_angle_to_rotation_matrix",
    "quaternion_to_axis_angle",
    "quaternion_to_rotation_matrix",
    "rotation_matrix_to_axis_angle",
    "rotation_matrix_to_quaternion",
)
_COMPOSITING = "pytorch3d.renderer.compositing"


# PyTorch3D's Functions take their arguments in the reverse order of its public functions.
def alpha_composite(features: Tensor, alphas: Tensor, indices: Tensor) -> Tensor:
    return ops.alpha_composite(indices, alphas, features)


def norm_weighted_sum(features: Tensor, alphas: Tensor, indices: Tensor) -> Tensor:
    return ops.norm_weighted_sum(indices, alphas, features)


def weighted_sum(features: Tensor, alphas: Tensor, indices: Tensor) -> Tensor:
    return ops.weighted_sum(indices, alphas, features)


ADAPTED = {
    f"{__name__}.{adapter.__name__}": f"gradguard.ops.{adapter.__name__}"
    for adapter in (alpha_composite, norm_weighted_sum, weighted_sum)
}
"""For each adapter, what the user should call."""

KNOWN_TARGETS = {
    "torch.nn.functional.grid_sample": "gradguard.ops.grid_sample",
    **{
        f"kornia.geometry.conversions.{spelling}": f"gradguard.ops.{name}"
        for name in _CONVERSIONS
        for spelling in (name.replace("axis_angle", "angle_axis"), name)
    },
    f"{_COMPOSITING}._CompositeAlphaPoints": f"{__name__}.alpha_composite",
    f"{_COMPOSITING}._CompositeNormWeightedSumPoints": f"{__name__}.norm_weighted_sum",
    f"{_COMPOSITING}._CompositeWeightedSumPoints": f"{__name__}.weighted_sum",
}
