"""Notice a choice that a non-finite value has made in place of the finite one that it stands for.

An error under a zero mask stands for 0, as does a mean over nothing, and `log(1 + exp(100))` for 100. An `argmin` or a
threshold that meets the NaN or infinity picks a branch by accident. The gradient of that branch is no repair.

A missing label may decide about its own element, as in `depth > 0`. It may not decide about others, as it does when it
has turned a median NaN, or wins an `argmin` against finite numbers.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from gradguard.diagnosis.invocation import BadValue, Invocation, is_pointwise
from gradguard.diagnosis.operations import ASSEMBLIES, REARRANGEMENTS, family
from gradguard.diagnosis.orderings import (
    CONTESTS,
    ORDERINGS,
    RANKINGS,
    SHRINKING,
    Choices,
    dense_in,
    has_a_nan_among_rivals,
)
from gradguard.diagnosis.trace import Trace
from gradguard.incident import Site
from gradguard.ops import all_finite

_NORMALIZATIONS = family("""softmax log_softmax softmin normalize batch_norm instance_norm group_norm layer_norm
    rms_norm cumsum cumprod""")
"""Each makes a statistic and spreads it, in one call."""


class Steering:
    """Of one traced pass."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._stand_ins: WeakSet[UntypedStorage] = WeakSet()
        self._statistics: WeakSet[UntypedStorage] = WeakSet()
        """Reductions in which a NaN has swallowed finite numbers, and what is made of those."""
        self._choices = Choices()

    @property
    def site(self) -> Site | None:
        """The first such choice that a gradient, or a branch in Python, depends on."""
        return self._choices.steering

    @property
    def follows_a_choice(self) -> bool:
        return bool(self._choices)

    def distrust(self, tensors: list[Tensor]) -> None:
        """Take the non-finite values in these for stand-ins, as those of an inner backward pass are."""
        self._stand_ins.update(each.untyped_storage() for each in tensors if not all_finite(each))

    def see(self, invocation: Invocation, result: Any) -> None:
        if self.site is not None or not (invocation.bad_inputs or invocation.bad_literals or self._choices):
            return
        op = invocation.site.op.rstrip("_")
        outputs = dense_in(result if invocation.target is None else invocation.target)
        self._choices.pass_on(op, dense_in((invocation.args, invocation.kwargs)), outputs)
        stand_ins = [each for each in invocation.bad_inputs if self._stands_in(each, invocation, outputs)]
        if stand_ins and op in ORDERINGS:
            self._choices.add(invocation.site, [each for each in outputs if _hides(op, stand_ins, each)])
        if op in ORDERINGS and any(map(math.isnan, invocation.bad_literals)):
            self._choices.add(invocation.site, outputs)
        self._follow_statistics(op, invocation, outputs)
        if stand_ins or (
            op in SHRINKING and any(self._trace.overflowed(each.tensor) for each in invocation.bad_inputs)
        ):
            self.distrust([each for each in outputs if each.is_floating_point()])

    def _stands_in(self, bad: BadValue, invocation: Invocation, outputs: list[Tensor]) -> bool:
        tensor, op = bad.tensor, invocation.site.op.rstrip("_")
        if tensor.untyped_storage() in self._stand_ins:
            return True
        if not bad.has_nan:
            return False
        is_spread = op not in ASSEMBLIES and any(each.numel() > tensor.numel() for each in outputs)
        if is_spread and (tensor.untyped_storage() in self._statistics or not tensor.dim()):
            return True
        if op in CONTESTS and has_a_nan_among_rivals(op, invocation.args, invocation.kwargs):
            return True
        return self._trace.lost_a_number(tensor) or (op in ORDERINGS and self._is_all_lost(tensor))

    def _is_all_lost(self, tensor: Tensor) -> bool:
        """Whether it is nothing but NaN, as after `x - np.median(x)`, and the batch did not bring it so."""
        origins = self._trace.provenance_of(tensor).nan
        is_missing_data = self._trace.was_given_the_batch and origins and all(each.kind == "input" for each in origins)
        return not is_missing_data and bool(tensor.isnan().all())

    def _follow_statistics(self, op: str, invocation: Invocation, outputs: list[Tensor]) -> None:
        sources = [each.tensor for each in invocation.bad_inputs if each.has_nan]
        for output in (each for each in outputs if sources and each.is_floating_point()):
            if op in _NORMALIZATIONS and _has_more_nans(output, sources):
                self.distrust([output])
            is_a_reduction = op not in REARRANGEMENTS and any(_reduces(each, output) for each in sources)
            is_inherited = any(each.untyped_storage() in self._statistics for each in sources)
            if is_inherited or (is_a_reduction and _has_more_nans(output, sources)):
                self._statistics.add(output.untyped_storage())


def _reduces(operand: Tensor, result: Tensor) -> bool:
    """By their shapes, which serves for any op."""
    if result.dim() != operand.dim():
        return result.dim() < operand.dim()
    return result.shape != operand.shape and all(
        new in (old, 1) for old, new in zip(operand.shape, result.shape, strict=True)
    )


def _has_more_nans(result: Tensor, operands: list[Tensor]) -> bool:
    """As a share of its elements. A row of nothing but NaN reduces to the same share."""
    return all(_share_of_nans(result) > _share_of_nans(each) for each in operands)


def _share_of_nans(tensor: Tensor) -> Fraction:
    return Fraction(int(tensor.isnan().count_nonzero()), max(tensor.numel(), 1))


def _hides(op: str, stand_ins: list[BadValue], output: Tensor) -> bool:
    """Whether a result depends on them and does not show it. One that is NaN itself is left to the rules."""
    if not output.is_floating_point() or op in RANKINGS:
        return True
    if not is_pointwise(op) or any(each.tensor.dim() > output.dim() for each in stand_ins):
        return all_finite(output)
    with torch.no_grad():
        return any((~each.tensor.isfinite() & output.isfinite()).any() for each in stand_ins)
