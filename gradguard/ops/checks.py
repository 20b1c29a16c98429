"""Argument checks and dtype rules that the ops share."""

from __future__ import annotations

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def require_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op} expects {name} to be a tensor, got {type(value).__name__}")


def require_floats(op: str, name: str, value: Tensor) -> None:
    require_tensor(op, name, value)
    if value.dtype not in _FLOATS:
        raise TypeError(f"{op} expects {name} to be float16, bfloat16, float32 or float64, got {value.dtype}")


def require_one_device(op: str, **tensors: Tensor) -> None:
    if len({tensor.device for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise ValueError(f"{op} expects its tensors on one device, got {found}")


def wrong_shape(op: str, name: str, expected: object, tensor: Tensor) -> ValueError:
    return ValueError(f"{op} expects {name} of shape {expected}, got {tuple(tensor.shape)}")


def under_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def common_dtype(op: str, **pair: Tensor) -> torch.dtype:
    """The dtype of two tensors. Only autocast, which mixes dtypes behind the user's back, may make them differ."""
    (first_name, first), (second_name, second) = pair.items()
    if first.dtype == second.dtype:
        return first.dtype
    if not under_autocast(first):
        raise TypeError(f"{op} expects {first_name} and {second_name} of one dtype, got {first.dtype}, {second.dtype}")
    return torch.promote_types(first.dtype, second.dtype)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # a needless `to` costs a microsecond


def widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in the precision that a result of `dtype` is computed in."""
    return cast(tensor, torch.float64 if dtype == torch.float64 else torch.float32)
