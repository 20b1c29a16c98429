"""Any tensor's values, in a form that a scan can read."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradguard.ops import backends, checks

_PIECE = 1 << 18  # elements


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no subclass, other than a parameter."""
    return type(tensor) is Tensor or type(tensor) is nn.Parameter


def floats_of(tensor: Tensor) -> Tensor | None:
    """Its real numbers: detached, strided, and in one block if a kernel will read them. None if it has no floats."""
    checks.require_tensor("all_finite", "each value", tensor)
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex) or dtype is torch.float4_e2m1fn_x2 or tensor.is_meta:
        return None
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_nested:
        tensor = _stored_values(tensor)
    if not is_plain(tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        tensor = tensor.as_subclass(Tensor)
    if dtype.is_complex:
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if is_plain(tensor) and backends.serves(tensor) and not tensor.is_contiguous():
        # Order is irrelevant, so a transposed or channels-last tensor is not copied.
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).contiguous()
    return tensor if tensor.numel() else None


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover a strided tensor. Each has few elements, and they lie close together."""
    if max(_extent(tensor), tensor.numel()) <= _PIECE:
        yield tensor
        return
    reaches = [(size - 1) * max(stride, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    for half in tensor.chunk(2, reaches.index(max(reaches))):
        yield from pieces(half)


def pieces_on_host(tensor: Tensor) -> Iterator[Tensor]:
    """Copies that need no memory on the device. A view with gaps would be gathered there, so its gaps come too."""
    tensor = tensor.detach()
    is_strided = is_plain(tensor) and tensor.layout is torch.strided and not tensor.is_nested
    if not is_strided or not tensor.numel():
        yield tensor.cpu()
    elif not tensor.is_meta:
        for piece in pieces(tensor.conj() if tensor.is_conj() else tensor):
            yield piece.as_strided([_extent(piece)], [1]).cpu().as_strided(piece.shape, piece.stride())


def _extent(tensor: Tensor) -> int:
    """How many elements of memory lie between its first and its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _stored_values(tensor: Tensor) -> Tensor:
    """The values of a nested, MKL-DNN or sparse tensor, as a strided one."""
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    if tensor.is_mkldnn:
        return tensor.to_dense()
    # Duplicate entries are summed, and finite ones can sum to infinity.
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()
