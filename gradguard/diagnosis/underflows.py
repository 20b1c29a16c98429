"""Follow values that underflowed to the logarithm that fails on them. Being finite, they leave no other trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradguard.diagnosis.evidence import Evidence
from gradguard.diagnosis.invocation import Invocation, is_pointwise
from gradguard.diagnosis.operations import only_copies_a_shape
from gradguard.diagnosis.sites import CallStack
from gradguard.records.incident import Site
from gradguard.tensors import flattened, is_dense, is_dense_float

_LOGARITHMS = frozenset({"log", "log2", "log10", "xlogy"})
_POSITIVE = frozenset({"exp", "exp2", "sigmoid", "expit", "softmax", "softmin", "softplus", "erfc", "ndtr"})
_PRODUCTS = frozenset({"mul", "rmul", "multiply", "div", "divide", "pow", "square"})
_RUNNING_PRODUCTS = frozenset({"prod", "cumprod"})
_DETERMINANTS = frozenset({"det", "linalg_det"})
_CASTS = frozenset({"to", "type", "type_as", "half", "bfloat16", "float"})
_MAY_UNDERFLOW = _POSITIVE | _PRODUCTS | _RUNNING_PRODUCTS | _DETERMINANTS | _CASTS
_MOST_NAMED = 4


@dataclass(frozen=True, eq=False)
class Underflow:
    """A call in which values have underflowed."""

    site: Site
    context: CallStack
    evidence: Evidence
    dtype: torch.dtype


class Underflows:
    """The underflows that each tensor of a pass holds.

    They are kept for whole tensors, so a true zero beside one that underflowed may be taken for it.
    """

    def __init__(self) -> None:
        self._in: WeakKeyDictionary[UntypedStorage, list[Underflow]] = WeakKeyDictionary()

    def under_a_logarithm(self, invocation: Invocation) -> list[Underflow]:
        """If this call is a logarithm, the underflows in its argument. Ask before `add`."""
        if _name(invocation) not in _LOGARITHMS:
            return []
        operands = self._operands(invocation)
        if not operands:
            return []
        operand, known = operands[-1]  # `xlogy` takes the logarithm of its last
        return list(known) if _is_tiny(operand).any() else []

    @torch.no_grad()  # or a checkpointed block would save more tensors than its recomputation does
    def add(self, invocation: Invocation, outputs: list[Tensor], describe: Callable[[Tensor], Underflow]) -> None:
        """Note the underflows that a call has passed on to its results, or has made itself.

        `describe` gets the mask of the elements that underflowed in this call.
        """
        name = _name(invocation)
        operands = self._operands(invocation)
        if not (operands or name in _MAY_UNDERFLOW) or only_copies_a_shape(name):
            return
        read = {tensor.untyped_storage() for tensor in invocation.inputs}
        written = outputs if invocation.target is None else [invocation.target]
        for output in written:
            is_view = invocation.target is None and output.untyped_storage() in read
            if is_view:
                continue
            tiny = _is_tiny(output)
            if not tiny.any():
                continue
            found = []
            for operand, known in operands:
                if _passes_on(name, operand, tiny):
                    found += known
            born = tiny & is_truly_nonzero(name, invocation.function, invocation.args, invocation.kwargs, output)
            if born.any():
                found.append(describe(born))
            if found:
                self._in[output.untyped_storage()] = list(dict.fromkeys(found))[-_MOST_NAMED:]

    def _operands(self, invocation: Invocation) -> list[tuple[Tensor, list[Underflow]]]:
        """The operands that hold underflows, as they were before the call, each with those underflows."""
        if not self._in:
            return []
        found = []
        for operand in filter(is_dense_float, _arguments(invocation.args, invocation.kwargs)):
            owner = invocation.target if operand is invocation.target_before else operand
            if owner is not None and (known := self._in.get(owner.untyped_storage())):
                found.append((operand, known))
        return found


def _name(invocation: Invocation) -> str:
    return _plain(invocation.site.op)


def _plain(op: str) -> str:
    return op.rstrip("_").removeprefix("special_")


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return flattened((args, {key: value for key, value in kwargs.items() if key != "out"}))


def _is_tiny(tensor: Tensor) -> Tensor:
    """Where a tensor is zero or subnormal. A subnormal number's logarithm is finite, but its slope overflows."""
    return tensor.detach().abs() < torch.finfo(tensor.dtype).tiny


def _passes_on(name: str, operand: Tensor, tiny: Tensor) -> bool:
    """Whether an operand's tiny values may be behind those of a result, which `tiny` masks."""
    is_aligned = is_pointwise(name) and operand.shape == tiny.shape
    passed_on = _is_tiny(operand) & tiny if is_aligned else _is_tiny(operand)
    return bool(passed_on.any())


def is_truly_nonzero(
    op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
) -> Tensor | bool:
    """Where exact arithmetic would not give zero, from operands that have not underflowed themselves."""
    name = _plain(op)
    values = [value for value in _arguments(args, kwargs) if is_dense(value) or type(value) in (int, float)]
    if name not in _MAY_UNDERFLOW or not values or kwargs.get("rounding_mode"):
        return False
    if name in _PRODUCTS:
        return reduce(torch.logical_and, (_is_ordinary(value).to(output.device) for value in values))
    first = values[0]
    if name in _RUNNING_PRODUCTS and args and args[0] is first and "out" not in kwargs:
        return function(_is_ordinary(first).to(first.dtype), *args[1:], **kwargs) != 0
    if name in _DETERMINANTS:
        return torch.linalg.slogdet(first).logabsdet.isfinite()
    if not is_dense(first) or first.shape != output.shape:
        return False
    return (first.isfinite() if name in _POSITIVE else _is_ordinary(first)).to(output.device)


def _is_ordinary(value: Tensor | float) -> Tensor:
    """Where a value is finite, and neither zero nor subnormal."""
    if not isinstance(value, Tensor):
        return torch.tensor(0 < abs(value) < torch.inf, device="cpu")
    return value.isfinite() & ~_is_tiny(value) if is_dense_float(value) else value != 0
