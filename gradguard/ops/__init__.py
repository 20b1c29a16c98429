"""Native ops, each with a pure-torch twin. Nothing here knows of the guard."""

from gradguard.ops.compositing import alpha_composite, norm_weighted_sum, weighted_sum
from gradguard.ops.finite import all_finite
from gradguard.ops.homogeneous import convert_points_from_homogeneous
from gradguard.ops.rotations import (
    axis_angle_to_quaternion,
    axis_angle_to_rotation_matrix,
    quaternion_to_axis_angle,
    quaternion_to_rotation_matrix,
    rotation_matrix_to_axis_angle,
    rotation_matrix_to_quaternion,
)
from gradguard.ops.sampling import grid_sample
from gradguard.ops.selection import where

__all__ = [
    "all_finite",
    "alpha_composite",
    "axis_angle_to_quaternion",
    "axis_angle_to_rotation_matrix",
    "convert_points_from_homogeneous",
    "grid_sample",
    "norm_weighted_sum",
    "quaternion_to_axis_angle",
    "quaternion_to_rotation_matrix",
    "rotation_matrix_to_axis_angle",
    "rotation_matrix_to_quaternion",
    "weighted_sum",
    "where",
]
