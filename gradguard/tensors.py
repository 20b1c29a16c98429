"""Small tensor helpers that diagnosis and repair share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.ops import all_finite, where

_CONTAINERS = (list, tuple, dict)
_WORTH_A_KERNEL = 2**15  # elements; below that, torch's lower overhead wins


def is_dense(value: Any) -> bool:
    """A tensor with ordinary storage that can be inspected element by element."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested or value.is_meta:
        return False
    kind = type(value)
    is_plain = kind is Tensor or kind is nn.Parameter or kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and not is_freed(value)


def is_freed(tensor: Tensor) -> bool:
    """FSDP takes a weight's memory away while the tensor lives on. Reading it then is a segfault."""
    try:
        return not tensor.untyped_storage().nbytes() and tensor.numel() > 0
    except (RuntimeError, NotImplementedError):  # a torch.func wrapper has no storage of its own
        return False


def is_dense_float(value: Any) -> bool:
    """A dense tensor of real or complex floats that are wider than 8 bits."""
    return is_dense(value) and (value.is_floating_point() or value.is_complex()) and value.dtype.itemsize > 1


def kept(tensor: Tensor) -> Tensor:
    """A copy, on the host if the device has no room for one."""
    try:
        return tensor.clone()
    except torch.OutOfMemoryError:
        return tensor.cpu()


def all_kept(tensors: list[Tensor]) -> Sequence[Tensor]:
    """A copy of each, made together where that works."""
    try:
        return _torch.clones_of(tensors)
    except RuntimeError:  # such as no room for them all
        return [*map(kept, tensors)]


def flattened(value: Any) -> list[Any]:
    """The leaves of an op's arguments or results."""
    if not isinstance(value, _CONTAINERS):
        return [value]
    leaves: list[Any] = []
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        leaves += flattened(item) if isinstance(item, _CONTAINERS) else (item,)
    return leaves


def floats_in(value: Any) -> list[Tensor]:
    """The dense float tensors among an op's arguments or results."""
    return [leaf for leaf in flattened(value) if is_dense_float(leaf)]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """An op's arguments with `change` applied to each leaf."""
    if type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item) for item in value)
    return change(value)


def non_finite(tensor: Tensor) -> Tensor | None:
    """The mask of NaN and infinite elements, or None if there are none."""
    return None if all_finite(tensor) else ~tensor.detach().isfinite()


def all_set(mask: Tensor) -> bool:
    return int(mask.count_nonzero()) == mask.numel()  # quicker than `all` on a CPU


def zero_unless_(tensor: Tensor, keep: Tensor) -> Tensor:
    """Zero in place what `keep` leaves out.

    The native select is several times quicker than `masked_fill_` on a scattered mask.
    """
    if tensor.numel() < _WORTH_A_KERNEL or tensor.requires_grad or not tensor.is_contiguous():
        return tensor.masked_fill_(~keep, 0)
    return tensor.copy_(where(keep, tensor, 0))


def is_zero_one(tensor: Tensor) -> bool:
    """Whether it holds nothing but 0 and 1, as a mask does."""
    return tensor.dtype is torch.bool or bool(((tensor == 0) | (tensor == 1)).all())


def in_double(value: Any) -> Any:
    """A float tensor or dtype widened to double precision; anything else as it is."""
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return value.to(in_double(value.dtype)) if is_dense_float(value) else value


class Noise:
    """Seeded random values that leave the user's random streams alone."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(0x6A7D + seed)

    def like(self, tensor: Tensor, low: float, high: float) -> Tensor:
        """Uniform values between the bounds, with this tensor's shape, type and device."""
        values = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
        return torch.empty_like(tensor).copy_(values.uniform_(low, high, generator=self._generator))

    def signed_like(self, tensor: Tensor) -> Tensor:
        """Values of either sign, with magnitudes near one, so that no element is small by chance."""
        return self.like(tensor, 0.5, 1.5) * self.like(tensor.real, -1, 1).sign()
