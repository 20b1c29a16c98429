"""Raise for an index that is out of range, as the CPU does. On CUDA the kernel would assert, and end the process."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradguard._torch.dispatch import TorchDispatchMode

_ALONG_A_DIMENSION = frozenset(
    {"index_select", "index_add", "index_copy", "index_fill", "index_reduce"}
    | {"gather", "scatter", "scatter_add", "scatter_reduce"}
)
_SUBSCRIPTS = frozenset({"index", "index_put", "index_put_impl", "unsafe_index"})
_LOOKUPS = frozenset({"embedding", "embedding_bag", "embedding_bag_forward_only"})
_LOSSES = frozenset({"nll_loss_forward", "nll_loss2d_forward"})


class CheckedIndices(TorchDispatchMode):
    """Checks each op's indices before it runs. For a pass on fewer rows than the step was written for."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.strip("_")
        for indices, size in _indices_of(name, args):
            if not (isinstance(indices, Tensor) and indices.numel()):
                continue
            if ((indices >= size) | (indices < -size)).any():
                raise IndexError(f"an index of `{name}` is out of range for a dimension of size {size}")
        return op(*args, **(kwargs or {}))


def _indices_of(name: str, args: Any) -> Iterator[tuple[Any, int]]:
    """Each set of indices that the op takes, with the size of the dimension that it picks from."""
    if name in _ALONG_A_DIMENSION and args[0].dim():
        yield args[2], args[0].shape[args[1]]
    elif name in _LOOKUPS:
        yield args[1], len(args[0])
    elif name in ("take", "put"):
        yield args[1], args[0].numel()
    elif name in _LOSSES:
        scores, labels, _, _, ignored = args
        yield labels[labels != ignored], scores.shape[min(1, scores.dim() - 1)]
    elif name in _SUBSCRIPTS:
        dimension = 0
        for indices in args[1]:
            is_a_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if not is_a_mask and dimension < args[0].dim():
                yield indices, args[0].shape[dimension]
            dimension += indices.dim() if is_a_mask else 1
