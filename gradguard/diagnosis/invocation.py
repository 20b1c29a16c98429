"""One call of an op, with its operands as they were before it ran."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.records.incident import Site
from gradguard.tensors import flattened, floats_in, is_dense, is_dense_float, mapped

_TRANSPARENT = frozenset({"BackwardHookFunction.apply", "_DDPSink.apply", "RegisterPostBackwardFunction.apply"})


@dataclass(frozen=True)
class BadValue:
    """A tensor that is not finite, and in which way."""

    tensor: Tensor
    has_nan: bool
    has_infinity: bool


def bad_values(tensors: list[Tensor]) -> list[BadValue]:
    """Those of the tensors that are not finite. Usually none is, which one scan of them all shows."""
    if all_finite(tensors):
        return []
    return [
        BadValue(tensor, has_nan=bool(tensor.isnan().any()), has_infinity=bool(tensor.isinf().any()))
        for tensor in tensors
        if not all_finite(tensor)
    ]


@dataclass(slots=True)
class Heard:
    """A call that is about to run, at a price that every call can pay: no value is read."""

    op: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    """Its operands."""
    target: Tensor | None
    """The operand that it overwrites."""
    runs_as: Callable[..., Any]
    """`function`, unless a rule has wrapped it."""

    @staticmethod
    def of(op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Heard:
        tensors = [value for value in flattened((args, kwargs)) if isinstance(value, Tensor)]
        target = _overwritten(op, args, kwargs)
        return Heard(op, function, args, kwargs, tensors, target if is_dense(target) else None, function)

    def outputs(self, result: Any) -> list[Any]:
        """What the call has written: its results, or the operand that it overwrote."""
        return flattened(result) if self.target is None else [self.target]


class Invocation:
    """A call with its operands scanned for bad values. Make it just before the op runs.

    Unlike `Heard` it waits for the device, and copies an operand that the op overwrites.
    """

    def __init__(self, site: Site, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.site = site
        self.function = function
        self.target = edited_in_place(site.op, args, kwargs)
        self.inputs = floats_in((args, kwargs))
        # These two get `target_before`, a copy, in place of the operand that the op overwrites.
        self.args = args
        self.kwargs = kwargs
        self.target_before: Tensor | None = None
        if (target := self.target) is not None:
            before = self.target_before = target.detach().clone().requires_grad_(target.requires_grad)
            self.args, self.kwargs = mapped(lambda leaf: before if leaf is target else leaf, (args, kwargs))
            self.inputs.append(_torch.base_of(target))
        self.bad_inputs = bad_values(self.inputs)
        self.bad_literals = [
            value for value in flattened((args, kwargs)) if isinstance(value, float) and not math.isfinite(value)
        ]
        self.first_node = _torch.next_node_number()
        """The autograd nodes that the op makes are numbered from here."""

    def outputs(self, result: Any) -> list[Tensor]:
        """The call's float results. An edit through a view is one of its base, which is where autograd records it."""
        return floats_in(result if self.target is None else _torch.base_of(self.target))


@cache
def is_pointwise(op: str) -> bool:
    """Whether torch tags this op as working element by element."""
    name = op.rstrip("_")
    packet = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"special_{name}", None)
    if packet is None or not hasattr(packet, "overloads"):
        return False
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def runs_the_users_code(op: str) -> bool:
    """Whether this is an `autograd.Function`, other than those of torch's that only return their operands."""
    return op.endswith(".apply") and op not in _TRANSPARENT


def edited_in_place(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The dense float tensor that a call overwrites, if any."""
    target = _overwritten(op, args, kwargs)
    return target if is_dense_float(target) else None


def _overwritten(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    in_place = op == "setitem" or kwargs.get("inplace") or (op.endswith("_") and op != "requires_grad_")
    return args[0] if in_place and args else kwargs.get("out")
