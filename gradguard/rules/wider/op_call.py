"""One torch call with its arguments, which a wide pass may run several times and in several types."""

from __future__ import annotations

from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

from torch import Tensor

from gradguard.rules.wider.kinds import (
    POINTWISE_STEPS,
    Kind,
    draws_on_the_side,
    has_steps,
    keeps_statistics,
    kind_of,
    works_by_element,
)
from gradguard.tensors import flattened, is_dense_float, mapped


class OpCall:
    """One call, with its arguments."""

    def __init__(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name = name
        self.kind = kind_of(name)
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.leaves = flattened((args, kwargs))
        """All of its arguments, out of any lists and dicts."""
        self.operands: list[Tensor] = [leaf for leaf in self.leaves if is_dense_float(leaf)]
        """Only the float tensors."""
        is_in_place = name[-1] == "_" or name == "setitem" or kwargs.get("inplace")
        self.target: Any = args[0] if args and is_in_place else kwargs.get("out")
        """What it edits in place: a tensor, a list of them, or None."""

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall:
        return OpCall(self.name, self.function, args, kwargs)

    def with_operands(self, change: Callable[[Any], Any]) -> OpCall:
        """The same call, with `change` applied to each leaf of its arguments."""
        return self.with_arguments(*mapped(change, (self.args, self.kwargs)))

    @property
    def jumps(self) -> bool:
        """Whether a small change of an operand can move a float result by a whole step."""
        takes_the_nearest = any(type(leaf) is str and leaf.startswith("nearest") for leaf in self.leaves)
        return has_steps(self.name) or takes_the_nearest or self.kwargs.get("rounding_mode") is not None

    @property
    def is_pointwise(self) -> bool:
        return self.name.rstrip("_") in POINTWISE_STEPS or works_by_element(self.name, self.args, self.kwargs)

    @property
    def needs_its_own_type(self) -> bool:
        """Whether it cannot run wide. A draw would take other random numbers, and a quantizer has no such kernel."""
        return self.kind in (Kind.NARROW, Kind.SCRIPT) or "quant" in self.name

    @property
    def is_collective(self) -> bool:
        return self._module.startswith("torch.distributed") or "c10d" in self._module

    @property
    def may_draw(self) -> bool:
        """Whether it may draw random numbers. Only a kernel's name tells that it does not."""
        is_a_kernel = isinstance(self.function, BuiltinFunctionType | MethodDescriptorType)
        return not is_a_kernel or self.kind is not Kind.ARITHMETIC or draws_on_the_side(self.name)

    @property
    def may_write_unseen(self) -> bool:
        """Whether it may edit an operand other than its target, as batch norm and a custom op do."""
        return keeps_statistics(self.name) or self._module.startswith("torch._ops")

    def may_have_written(self, operand: Tensor, copy: Tensor) -> bool:
        """Whether it may have edited this copy of an operand, and left its version as it was."""
        if operand.requires_grad or operand.is_inference() or 0 in operand.stride():
            return False
        if self.is_collective:
            return True
        return keeps_statistics(self.name) and copy.itemsize > operand.itemsize

    @property
    def _module(self) -> str:
        return getattr(self.function, "__module__", None) or ""
