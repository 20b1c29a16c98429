"""One scan of many tensors for NaN and infinity."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from gradguard._torch import without_dispatch_modes
from gradguard.ops import backends, blocks, cuda_scan, torch_scan


def all_finite(tensors: Tensor | Iterable[Tensor | None]) -> bool:
    """Whether no element of any tensor is NaN or infinite. Exact, where `x.sum().isfinite()` overflows.

    Takes every dtype, with any strides or sparse layout. `None`, as in a missing gradient, counts as finite.
    Costs one host sync for each accelerator. Without our kernels, an infinite or huge value costs a second.
    """
    return scan([tensors] if isinstance(tensors, Tensor) else list(tensors), False)


def scan(tensors: list[Tensor | None], modest: bool) -> bool:
    """`all_finite` of a list. With `modest`, huge values fail too."""
    passed, unread = backends.cpu.scan_on_host(tensors, backends.TENSOR_ACCESS, modest, torch.get_num_threads())
    if not passed or not unread:
        return passed
    try:
        return _scan_elsewhere(unread, modest)
    except RuntimeError as error:
        if not backends.ran_out_of_memory(error):
            raise
    with without_dispatch_modes():  # the device is full, so its tensors come to the host a piece at a time
        return all(_scan_elsewhere([piece], modest) for tensor in unread for piece in blocks.pieces_on_host(tensor))


def _scan_elsewhere(tensors: list[Tensor], modest: bool) -> bool:
    """Scan what the CPU's kernel could not read as it lay: by a kernel if a copy allows that, or else by torch."""
    on_gpus, unread = cuda_scan.spans_of(tensors, modest)
    if not unread:
        return cuda_scan.passes(on_gpus)
    with without_dispatch_modes():  # a mode, such as selective checkpointing's, must see no more than of a kernel
        # Spans hold addresses only, so this list keeps the copies alive.
        values = [floats for floats in map(blocks.floats_of, unread) if floats is not None]
        passed, unread = backends.cpu.scan_on_host(values, backends.TENSOR_ACCESS, modest, torch.get_num_threads())
        more, unread = cuda_scan.spans_of(unread, modest)
        on_gpus |= {index: on_gpus.get(index, b"") + packed for index, packed in more.items()}
        return passed and cuda_scan.passes(on_gpus) and torch_scan.scan(unread, modest)
