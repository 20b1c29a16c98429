"""What widening must know about a call, mostly by the name of its op."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis.invocation import is_pointwise
from gradguard.diagnosis.operations import only_copies_a_shape
from gradguard.tensors import flattened, is_dense_float, mapped


class Kind(Enum):
    ARITHMETIC = auto()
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
_POINTWISE_STEPS = frozenset(
    {
        *("floor", "ceil", "round", "trunc", "fix", "frac", "sign", "sgn", "heaviside", "hardshrink", "threshold"),
        *("floor_divide", "floordiv", "rfloordiv", "remainder", "mod", "rmod", "fmod", "nextafter"),
        *("eq", "ne", "gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal", "not_equal"),
        *("isclose", "logical_and", "logical_or", "logical_xor", "logical_not"),
    }
)
_STEPS = ("hist", "unique", "fake_quant", "frexp", "nearest")
"""Parts of the names of the other ops whose float results jump."""
_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"})
_DRAWS_ON_THE_SIDE = ("attention", "lstm", "gru", "rnn")
_KEEP_STATISTICS = ("batch_norm", "instance_norm", "fused_moving_avg", ".apply")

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
    if op in _VIEWS or any(each.is_view for each in overloads):
        return Kind.VIEW
    if op.rstrip("_") in _DROPOUTS:
        return Kind.DROPOUT
    draws = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    if draws and not _draws_on_the_side(op):
        return Kind.FILL if op.endswith("_") else Kind.NARROW
    return Kind.NARROW if op in _NARROW else Kind.ARITHMETIC


def works_by_element(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call is pointwise. The name does not tell for `max` and `min`, which reduce a single tensor."""
    if op in ("max", "min"):
        return "other" in kwargs or (len(args) > 1 and isinstance(args[1], Tensor))
    return is_pointwise(op)


class Op:
    """One call, with its arguments."""

    def __init__(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name = name
        self.kind = kind_of(name)
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.leaves = flattened((args, kwargs))
        self.operands: list[Tensor] = [each for each in self.leaves if is_dense_float(each)]
        is_in_place = name[-1] == "_" or name == "setitem" or kwargs.get("inplace")
        self.target: Any = args[0] if args and is_in_place else kwargs.get("out")
        """What it edits in place: a tensor, a list of them, or None."""

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        return Op(self.name, self.function, args, kwargs)

    def with_operands(self, change: Callable[[Any], Any]) -> Op:
        """With `change` applied to each leaf of its arguments."""
        return self.with_arguments(*mapped(change, (self.args, self.kwargs)))

    @property
    def jumps(self) -> bool:
        """Whether a small change of an operand can move a float result by a whole step."""
        takes_the_nearest = any(type(each) is str and each.startswith("nearest") for each in self.leaves)
        return _jumps(self.name) or takes_the_nearest or self.kwargs.get("rounding_mode") is not None

    @property
    def is_pointwise(self) -> bool:
        return self.name.rstrip("_") in _POINTWISE_STEPS or works_by_element(self.name, self.args, self.kwargs)

    @property
    def needs_its_own_type(self) -> bool:
        """A draw in another type would take other random numbers, and a quantizer has no kernel for one."""
        return self.kind in (Kind.NARROW, Kind.SCRIPT) or "quant" in self.name

    @property
    def is_collective(self) -> bool:
        return self._module.startswith("torch.distributed") or "c10d" in self._module

    @property
    def may_draw(self) -> bool:
        """Only a kernel's name tells that it does not."""
        is_a_kernel = isinstance(self.function, BuiltinFunctionType | MethodDescriptorType)
        return not is_a_kernel or self.kind is not Kind.ARITHMETIC or _draws_on_the_side(self.name)

    @property
    def may_write_unseen(self) -> bool:
        """Whether it may edit an operand other than its target, as batch norm and a custom op do."""
        return _keeps_statistics(self.name) or self._module.startswith("torch._ops")

    def may_have_written(self, operand: Tensor, copy: Tensor) -> bool:
        """Whether it may have edited this copy of an operand, and left its version as it was."""
        if operand.requires_grad or operand.is_inference() or 0 in operand.stride():
            return False
        return self.is_collective or (_keeps_statistics(self.name) and copy.itemsize > operand.itemsize)

    @property
    def _module(self) -> str:
        return getattr(self.function, "__module__", None) or ""


@cache
def _jumps(op: str) -> bool:
    return op.strip("_") in _POINTWISE_STEPS or any(each in op for each in _STEPS)


@cache
def _draws_on_the_side(op: str) -> bool:
    return any(each in op for each in _DRAWS_ON_THE_SIDE)


@cache
def _keeps_statistics(op: str) -> bool:
    return any(each in op for each in _KEEP_STATISTICS)


def _overloads_of(op: str) -> list[Any]:
    packet = getattr(torch.ops.aten, op, None)
    return [getattr(packet, name) for name in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
