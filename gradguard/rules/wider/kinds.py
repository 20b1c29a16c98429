"""What widening must know about a call, mostly by the name of its op."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis.invocation import is_pointwise
from gradguard.diagnosis.operations import only_copies_a_shape


class Kind(Enum):
    """How a call must be treated in a wide pass."""

    ARITHMETIC = auto()
    """Any call that is of no other kind."""
    HANDLE = auto()
    """It is about the tensor object or its memory, so it must get that very tensor."""
    VIEW = auto()
    """It loses nothing, and a later edit may go through its result."""
    CAST = auto()
    NARROW = auto()
    """It draws random numbers or hands out its operand, so it runs in its own types. Its result is then widened."""
    FRESH = auto()
    """It reads only its operand's shape and type."""
    FUNCTION = auto()
    """An `autograd.Function`, whose own calls are widened one by one."""
    SCRIPT = auto()
    """It may decide or keep state unseen, so it runs once, as written."""
    DROPOUT = auto()
    """Its mask is drawn in the nominal type, and applied in the wide one."""
    FILL = auto()
    """It draws random numbers in place."""


TORCHSCRIPT = "TorchScript"
"""Stands for the name of an op."""
_HANDLES = frozenset(
    {
        *("requires_grad_", "detach_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
        *("data_ptr", "untyped_storage", "storage", "storage_offset", "element_size", "record_stream", "dlpack"),
        *("is_contiguous", "is_complex", "ndimension", "nelement", "get_device", "dlpack_device"),
        "_NoopSaveInputs.apply",  # how a checkpoint kept its inputs in earlier releases of torch
    }
)
_VIEWS = frozenset({"getitem", "T", "mT", "H", "mH", "real", "imag", "cpu", "cuda", "iter"})
_CASTS = frozenset({"to", "type", "type_as", "half", "bfloat16", "float", "double"})
_NARROW = frozenset({"numpy", "array", "repr", "deepcopy", "reduce_ex", "gumbel_softmax"})
_FRESH = frozenset({"result_type", "new"})
POINTWISE_STEPS = frozenset(
    {
        *("floor", "ceil", "round", "trunc", "fix", "frac", "sign", "sgn", "heaviside", "hardshrink", "threshold"),
        *("floor_divide", "floordiv", "rfloordiv", "remainder", "mod", "rmod", "fmod", "nextafter"),
        *("eq", "ne", "gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal", "not_equal"),
        *("isclose", "logical_and", "logical_or", "logical_xor", "logical_not"),
    }
)
"""The pointwise ops whose results jump."""
_STEPS = ("hist", "unique", "fake_quant", "frexp", "nearest")
"""Parts of the names of the other ops whose float results jump."""
_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"})
_DRAWS_ON_THE_SIDE = ("attention", "lstm", "gru", "rnn")
"""Parts of the names of ops that are arithmetic, although they may have dropout built in."""
_KEEP_STATISTICS = ("batch_norm", "instance_norm", "fused_moving_avg", ".apply")
"""Parts of the names of ops that may update an operand, such as a running mean, and do not say so."""

COPIES = frozenset(
    {
        *("clone", "copy", "cat", "concat", "stack", "repeat", "repeat_interleave", "tile", "flip", "roll", "pad"),
        *("where", "masked_fill", "masked_select", "gather", "index_select", "take_along_dim", "setitem", "embedding"),
        *("tril", "triu", "fill", "zero", "neg", "abs", "sort", "topk", "amax", "amin", "tensor", "as_tensor"),
    }
)
"""Each element of the result is one of an operand's, but for its sign."""
UNROUNDED = COPIES | {
    *("max", "min", "maximum", "minimum", "clamp", "clip", "clamp_min", "clamp_max", "relu", "hardtanh", "nan_to_num"),
    *("round", "floor", "ceil", "trunc", "sign", "scatter", "max_pool1d", "max_pool2d", "max_pool3d"),
    *("median", "nanmedian", "kthvalue"),
}
"""The ops whose results have no rounding error."""


@cache
def kind_of(op: str) -> Kind:
    overloads = _overloads_of(op)
    if op in _HANDLES:
        return Kind.HANDLE
    if op == TORCHSCRIPT:
        return Kind.SCRIPT
    if op.endswith(".apply"):
        return Kind.FUNCTION
    if op in _FRESH or only_copies_a_shape(op):
        return Kind.FRESH
    if op in _CASTS:
        return Kind.CAST
    if op in _VIEWS or any(overload.is_view for overload in overloads):
        return Kind.VIEW
    if op.rstrip("_") in _DROPOUTS:
        return Kind.DROPOUT
    draws = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
    if draws and not draws_on_the_side(op):
        return Kind.FILL if op.endswith("_") else Kind.NARROW
    return Kind.NARROW if op in _NARROW else Kind.ARITHMETIC


def works_by_element(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call is pointwise. The name does not tell for `max` and `min`, which reduce a single tensor."""
    if op in ("max", "min"):
        return "other" in kwargs or (len(args) > 1 and isinstance(args[1], Tensor))
    return is_pointwise(op)


@cache
def has_steps(op: str) -> bool:
    """Whether the name alone says that the op's result jumps."""
    return op.strip("_") in POINTWISE_STEPS or any(part in op for part in _STEPS)


@cache
def draws_on_the_side(op: str) -> bool:
    return any(part in op for part in _DRAWS_ON_THE_SIDE)


@cache
def keeps_statistics(op: str) -> bool:
    return any(part in op for part in _KEEP_STATISTICS)


def _overloads_of(op: str) -> list[Any]:
    """ATen's overloads of this name, if it has any."""
    packet: Any = getattr(torch.ops.aten, op, None)
    if not hasattr(packet, "overloads"):
        return []
    return [getattr(packet, name) for name in packet.overloads()]
