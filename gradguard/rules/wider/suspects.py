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
        outputs = flattened(result if invocation.target is None else invocation.target)
        read = {each.untyped_storage() for each in invocation.inputs} if invocation.target is None else ()
        for output in filter(is_dense_float, outputs):
            if output.untyped_storage() in read or all_set(output):
                continue
            if self._reads_doubtful(invocation) or not _makes_true_zeros(invocation, output):
                self._doubtful.add(output.untyped_storage())

    def is_at_a_pole(self, invocation: Invocation, born: Tensor | None) -> bool:
        """Ask before `add`. `born` masks the results that are not finite although their operands are."""
        name = invocation.site.op.rstrip("_")
        if any(not each.numel() for each in invocation.inputs):
            return True
        if name in _MEANS_OVER_LABELS:
            return born is not None and not born.dim() and invocation.inputs[0].dtype.itemsize > 2
        operand = _operand_with_a_pole(name, invocation)
        owner = invocation.target if operand is invocation.target_before else operand
        if operand is None or (is_dense(owner) and owner.untyped_storage() in self._doubtful):  # type: ignore[union-attr]
            return False
        zeros = torch.as_tensor(operand == 0)
        return bool(zeros.any()) and (born is None or not (born & ~zeros.to(born.device)).any())

    def _reads_doubtful(self, invocation: Invocation) -> bool:
        is_fresh = kind_of(invocation.site.op) in (Kind.NARROW, Kind.FRESH)
        return not is_fresh and any(each.untyped_storage() in self._doubtful for each in invocation.inputs)


def born_in(invocation: Invocation, result: Any) -> Tensor | None:
    """The mask of a result's non-finite elements that no operand's explain; None if there are none."""
    outputs = filter(is_dense_float, flattened(result if invocation.target is None else invocation.target))
    output = next((each for each in outputs if not all_finite(each)), None)
    if output is None or invocation.bad_literals:
        return None
    born = ~output.isfinite()
    if invocation.bad_inputs:
        if not works_by_element(invocation.site.op, invocation.args, invocation.kwargs):
            return None
        born = reduce(torch.logical_and, (each.isfinite() for each in _operands(invocation, output)), born)
    return born if born.any() else None


def _operand_with_a_pole(name: str, invocation: Invocation) -> Any:
    args, is_reflected = invocation.args, getattr(invocation.function, "__name__", "").startswith("__r")
    if name in _DIVISIONS and len(args) > 1:
        return args[0] if is_reflected else args[1]
    is_a_root = name == "pow" and len(args) > 1 and not is_reflected and type(args[1]) in (int, float) and args[1] < 1
    return args[0] if args and (is_a_root or name in _POLE_AT_ZERO) else None


def _makes_true_zeros(invocation: Invocation, output: Tensor) -> bool:
    name, kind = invocation.site.op.rstrip("_"), kind_of(invocation.site.op)
    if name in COPIES or kind in (Kind.VIEW, Kind.NARROW, Kind.FRESH, Kind.DROPOUT) or not invocation.inputs:
        return True
    first = invocation.inputs[0]
    if name in _TOTALS:
        return len(invocation.inputs) == 1 and not first.is_complex() and not (first < 0).any()
    if kind is Kind.CAST:
        return first.shape == output.shape and int(first.count_nonzero()) == int(output.count_nonzero())
    if name not in _ZERO_IF_ONE_IS and name not in _ZERO_IF_ALL_ARE:
        return False
    operands = _operands(invocation, output)
    if not output.requires_grad and all(map(is_zero_one, operands)):
        return True
    combine = torch.logical_or if name in _ZERO_IF_ONE_IS else torch.logical_and
    return not ((output == 0) & ~reduce(combine, (each == 0 for each in operands))).any()


def _operands(invocation: Invocation, output: Tensor) -> list[Tensor]:
    """Of a pointwise op, with its numbers as tensors."""
    given = flattened((invocation.args, {key: value for key, value in invocation.kwargs.items() if key != "out"}))
    numbers = [torch.tensor(each, device=output.device) for each in invocation.args if type(each) in (int, float)]
    return [each.to(output.device) for each in given if is_dense(each)] + numbers
