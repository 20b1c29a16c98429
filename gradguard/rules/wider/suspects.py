"""What a traced pass shows about whether a wider type could help, so that most true singularities cost no replay."""

from __future__ import annotations

from functools import reduce
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from gradguard.diagnosis.invocation import Invocation
from gradguard.ops import all_finite
from gradguard.rules.wider.kinds import COPIES, Kind, kind_of, works_by_element
from gradguard.tensors import all_set, flattened, is_dense, is_dense_float, is_zero_one

_POLE_AT_ZERO = frozenset({"reciprocal", "log", "log2", "log10", "sqrt", "rsqrt"})
_DIVISIONS = frozenset({"div", "divide", "true_divide"})
_ZERO_IF_ONE_IS = _DIVISIONS | {"mul", "rmul", "multiply", "square", "pow", "sqrt", "sin", "tanh", "expm1"}
_ZERO_IF_ALL_ARE = frozenset({"add", "radd", "sub"})
_TOTALS = frozenset({"sum", "mean", "max"})
_MEANS_OVER_LABELS = frozenset({"cross_entropy", "nll_loss"})


class TrueZeros:
    """Which tensors hold only zeros that are zero in any type. In doubt, a zero is put down to rounding."""

    def __init__(self) -> None:
        self._doubtful: WeakSet[UntypedStorage] = WeakSet()

    def add(self, invocation: Invocation, result: Any) -> None:
        """Note which of a call's results may hold zeros that rounding has made."""
        outputs = flattened(result if invocation.target is None else invocation.target)
        read = {operand.untyped_storage() for operand in invocation.inputs} if invocation.target is None else ()
        for output in filter(is_dense_float, outputs):
            if output.untyped_storage() in read or all_set(output):  # a view, or it has no zeros
                continue
            if self._reads_doubtful(invocation) or not _makes_true_zeros(invocation, output):
                self._doubtful.add(output.untyped_storage())

    def is_at_a_pole(self, invocation: Invocation, born: Tensor | None) -> bool:
        """Whether the call is singular in any type, as a division by a true zero is. Ask before `add`.

        `born` masks the results that are not finite although their operands are.
        """
        name = invocation.site.op.rstrip("_")
        if any(not tensor.numel() for tensor in invocation.inputs):
            return True
        if name in _MEANS_OVER_LABELS:  # over no labels; but in half precision the sum may have overflowed
            return born is not None and not born.dim() and invocation.inputs[0].dtype.itemsize > 2

        operand = _operand_with_a_pole(name, invocation)
        if operand is None:
            return False
        owner: Any = invocation.target if operand is invocation.target_before else operand
        if is_dense(owner) and owner.untyped_storage() in self._doubtful:
            return False
        zeros = torch.as_tensor(operand == 0)
        if not zeros.any():
            return False
        return born is None or not (born & ~zeros.to(born.device)).any()

    def _reads_doubtful(self, invocation: Invocation) -> bool:
        is_fresh = kind_of(invocation.site.op) in (Kind.NARROW, Kind.FRESH)
        return not is_fresh and any(operand.untyped_storage() in self._doubtful for operand in invocation.inputs)


def born_in(invocation: Invocation, result: Any) -> Tensor | None:
    """The mask of a result's non-finite elements that no operand's explain; None if there are none."""
    outputs = filter(is_dense_float, flattened(result if invocation.target is None else invocation.target))
    output = next((tensor for tensor in outputs if not all_finite(tensor)), None)
    if output is None or invocation.bad_literals:
        return None
    born = ~output.isfinite()
    if invocation.bad_inputs:
        if not works_by_element(invocation.site.op, invocation.args, invocation.kwargs):
            return None
        born = reduce(torch.logical_and, (operand.isfinite() for operand in _operands(invocation, output)), born)
    return born if born.any() else None


def _operand_with_a_pole(name: str, invocation: Invocation) -> Any:
    """The tensor or number at whose zeros the call or its slope is singular. None if it has none."""
    args = invocation.args
    is_reflected = getattr(invocation.function, "__name__", "").startswith("__r")  # as `__rdiv__` is
    if name in _DIVISIONS and len(args) > 1:
        return args[0] if is_reflected else args[1]
    is_a_power = name == "pow" and len(args) > 1 and not is_reflected
    is_a_root = is_a_power and type(args[1]) in (int, float) and args[1] < 1
    if args and (is_a_root or name in _POLE_AT_ZERO):
        return args[0]
    return None


def _makes_true_zeros(invocation: Invocation, output: Tensor) -> bool:
    """Whether each zero of the output is one in any type, given that those of the operands are."""
    name = invocation.site.op.rstrip("_")
    kind = kind_of(invocation.site.op)
    if name in COPIES or kind in (Kind.VIEW, Kind.NARROW, Kind.FRESH, Kind.DROPOUT) or not invocation.inputs:
        return True
    first = invocation.inputs[0]
    if name in _TOTALS:  # terms of one sign cannot cancel
        return len(invocation.inputs) == 1 and not first.is_complex() and not (first < 0).any()
    if kind is Kind.CAST:
        return first.shape == output.shape and int(first.count_nonzero()) == int(output.count_nonzero())
    if name not in _ZERO_IF_ONE_IS and name not in _ZERO_IF_ALL_ARE:
        return False
    operands = _operands(invocation, output)
    if not output.requires_grad and all(map(is_zero_one, operands)):
        return True
    combine = torch.logical_or if name in _ZERO_IF_ONE_IS else torch.logical_and
    must_be_zero = reduce(combine, (operand == 0 for operand in operands))
    return not ((output == 0) & ~must_be_zero).any()


def _operands(invocation: Invocation, output: Tensor) -> list[Tensor]:
    """The operands of a pointwise op on its output's device, with its numbers as tensors."""
    given = flattened((invocation.args, {key: value for key, value in invocation.kwargs.items() if key != "out"}))
    numbers = [torch.tensor(number, device=output.device) for number in invocation.args if type(number) in (int, float)]
    return [tensor.to(output.device) for tensor in given if is_dense(tensor)] + numbers
