"""One scan of many tensors for NaN and infinity."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor, nn

from gradguard.ops import backends

_HALF = (2, 0x7C00, 0x7C00)
_SINGLE = (4, 0x7F80_0000, 0x7F80_0000)
_DOUBLE = (8, 0x7FF0 << 48, 0x7FF0 << 48)

# (bytes in a word, mask, pattern): a word is non-finite when word & mask == pattern.
_FORMATS = {
    torch.float16: _HALF,
    torch.bfloat16: (2, 0x7F80, 0x7F80),
    torch.float32: _SINGLE,
    torch.float64: _DOUBLE,
    torch.complex32: _HALF,
    torch.complex64: _SINGLE,
    torch.complex128: _DOUBLE,
    torch.float8_e5m2: (1, 0x7C, 0x7C),
    torch.float8_e4m3fn: (1, 0x7F, 0x7F),
    torch.float8_e5m2fnuz: (1, 0xFF, 0x80),
    torch.float8_e4m3fnuz: (1, 0xFF, 0x80),
    torch.float8_e8m0fnu: (1, 0xFF, 0xFF),
}

_PLAIN = (Tensor, nn.Parameter)
_CPU = torch.device("cpu")

# What csrc/spans.h reads a tensor with, in the order of its `Tool`.
_READERS = ("dtype", "is_nested", "is_cpu", "is_cuda", "nbytes", "is_contiguous", "data_ptr", "get_device")


def tools_for(formats: dict[torch.dtype, tuple[int, int, int]]) -> tuple[object, ...]:
    """`formats` replaces the bit patterns that some dtypes are searched for."""
    return (*_PLAIN, _FORMATS | formats, backends.cuda is not None, *(getattr(Tensor, name) for name in _READERS))


_TOOLS = tools_for({})


def all_finite(tensors: Tensor | Iterable[Tensor | None]) -> bool:
    """Whether no element of any tensor is NaN or infinite. Exact, where `x.sum().isfinite()` overflows.

    Takes every dtype, with any strides or sparse layout. `None`, as in a missing gradient, counts as finite.
    Costs one host sync for each accelerator.
    """
    return scan([tensors] if isinstance(tensors, Tensor) else list(tensors), _TOOLS)


def scan(given: list[Tensor | None], tools: tuple[object, ...]) -> bool:
    # The spans hold addresses only, so these lists keep the tensors alive.
    spans, others = backends.cpu.spans_of(given, tools)
    if others:
        blocks = [_as_one_block(each) for each in others if _can_be_non_finite(each)]
        more, others = backends.cpu.spans_of(blocks, tools)
        spans |= {index: spans.get(index, b"") + packed for index, packed in more.items()}
    for index, packed in spans.items():
        if index >= 0 and not _kernel_works_on(index):
            return all_finite_in_torch(
                _as_one_block(each) for each in given if each is not None and _can_be_non_finite(each)
            )
        if not backends.launch("all_finite", _CPU if index < 0 else torch.device("cuda", index), packed):
            return False
    return not others or all_finite_in_torch(others)


def all_finite_in_torch(tensors: Iterable[Tensor]) -> bool:
    """The pure-torch twin of `all_finite`, for strided tensors."""
    verdicts = defaultdict(list)
    for tensor in tensors:
        if not tensor.is_meta:
            widened = tensor.float() if tensor.dtype.itemsize == 1 else tensor  # torch has no float8 isfinite
            verdicts[tensor.device].append(widened.isfinite().all())
    return all(bool(torch.stack(flags).all()) for flags in verdicts.values())


@cache
def _kernel_works_on(index: int) -> bool:
    """Tried once for each GPU: a module built for other architectures must not let a NaN pass, or stop a run."""
    device = torch.device("cuda", index)
    values = torch.ones(2, 100_003, device=device)
    values[1, -1] = torch.nan
    try:
        packed = [backends.cpu.spans_of([row], _TOOLS)[0][index] for row in values]
        works = [backends.launch("all_finite", device, each) for each in packed] == [True, False]
    except RuntimeError:
        works = False
    if not works:
        warnings.warn(f"gradguard's CUDA scan does not work on {device}, so torch's is used", stacklevel=1)
    return works


def _can_be_non_finite(value: object) -> bool:
    if not isinstance(value, Tensor):
        raise TypeError(f"all_finite expects tensors or None, got {type(value).__name__}")
    return value.dtype in _FORMATS


def _as_one_block(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested:
        tensor = _stored_values(tensor)
    scannable = type(tensor) in _PLAIN and backends.serves(tensor)
    return _without_gaps(tensor) if scannable and not tensor.is_contiguous() else tensor


def _stored_values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    if tensor.is_mkldnn:
        return tensor.to_dense()
    # Duplicate entries are summed, and finite ones can sum to infinity.
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def _without_gaps(tensor: Tensor) -> Tensor:
    """The same values in one block. Order is irrelevant, so a transposed or channels-last tensor is not copied."""
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(by_stride).contiguous()
