"""Notice a choice that a non-finite value has made in place of the finite one that it stands for.

An error under a zero mask stands for 0, as does a mean over nothing, and `log(1 + exp(100))` for 100. An `argmin` or a
threshold that meets the NaN or infinity picks a branch by accident. The gradient of that branch is no repair.

A missing label may decide about its own element, as in `depth > 0`. Once it has swallowed finite numbers, as in a sum,
it stands for them and may decide nothing. Nor may it win an `argmin` against them.
A NaN that the pass itself has made is no missing label.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from gradguard.diagnosis.choices import Choices, dense_in
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.invocation import BadValue, Invocation, is_pointwise
from gradguard.diagnosis.operations import ASSEMBLIES, REARRANGEMENTS, only_copies_a_shape
from gradguard.diagnosis.orderings import (
    BINNINGS,
    CONTESTS,
    NAN_TESTS,
    ORDERINGS,
    RANKINGS,
    asks_for_nan,
    bins_a_bad_value,
    classes_among,
    has_a_false_infinity,
    has_a_floor_beyond_underflow,
    has_a_nan_among_rivals,
    has_an_infinite_winner,
    may_decide,
    scales_an_infinity_back,
    shrinks,
    tests_for_bad_values,
)
from gradguard.ops import all_finite
from gradguard.tensors import is_dense_float

_SELECTIONS = REARRANGEMENTS | ASSEMBLIES | {"nan_to_num"}
"""They mix no elements, and remove a bad one only on purpose."""


class Steering:
    """Finds such choices in one traced pass, and gives them to `choices` to follow.

    A stand-in is a non-finite value that stands for a finite one.
    """

    def __init__(self, trace: ForwardTrace, choices: Choices) -> None:
        self._trace = trace
        self._choices = choices
        self._stand_ins: WeakSet[UntypedStorage] = WeakSet()

    def distrust(self, tensors: list[Tensor]) -> None:
        """Take the non-finite values in these for stand-ins, as those of an inner backward pass are."""
        self._stand_ins.update(tensor.untyped_storage() for tensor in tensors if not all_finite(tensor))

    @torch.no_grad()  # or a checkpointed block would save more tensors than its recomputation does
    def see(self, invocation: Invocation, result: Any) -> None:
        """Note what a call that has run has chosen by a bad value, and which of its results are stand-ins."""
        bad_inputs = invocation.bad_inputs
        if self._choices.steering or not (bad_inputs or invocation.bad_literals or self._choices):
            return
        op = invocation.site.op.rstrip("_")
        results = result if invocation.target is None else invocation.target
        self._choices.see(op, (invocation.args, invocation.kwargs), results)
        outputs = dense_in(results)
        if bad_inputs:
            classes = classes_among(op, outputs, any(bad.has_nan for bad in bad_inputs))
            self._choices.made_up_labels.add(invocation.site, classes)

        stand_ins = [bad for bad in bad_inputs if self._stands_in(bad, invocation, outputs)]
        self._choices.add(invocation.site, self._chosen_among(outputs, op, invocation, stand_ins))
        makes_a_label = op not in ORDERINGS and _makes_a_label(op, invocation)
        if makes_a_label and (stand_ins or self._meets_an_overflow(bad_inputs)):
            self._choices.add(invocation.site, [output for output in outputs if not is_dense_float(output)])
        self.distrust(self._stand_ins_among(outputs, op, invocation, stand_ins))

    def _chosen_among(
        self, outputs: list[Tensor], op: str, invocation: Invocation, stand_ins: list[BadValue]
    ) -> list[Tensor]:
        """The results that a bad operand has decided, and that do not show it."""
        orders_a_nan = op in ORDERINGS and any(map(math.isnan, invocation.bad_literals))
        is_a_test = tests_for_bad_values(op, invocation.args)
        drops_an_overflow = is_a_test and any(
            self._trace.holds_an_overflow(bad.tensor) for bad in invocation.bad_inputs
        )
        if orders_a_nan or drops_an_overflow:
            return outputs
        if not stand_ins:
            return []
        if op in ORDERINGS:
            return [output for output in outputs if _hides(op, stand_ins, output)]
        if op in _SELECTIONS:
            return []

        floats = [output for output in outputs if output.is_floating_point()]
        if is_pointwise(op):  # as `x / inf` does
            infinite = [bad for bad in stand_ins if bad.has_infinity]
            return [output for output in floats if _hides(op, infinite, output)]
        if op in NAN_TESTS or not _makes_a_label(op, invocation):
            return []
        if op.startswith("unique"):
            return floats
        return [output for output in floats if not output.requires_grad and all_finite(output)]  # as `histc` counts

    def _stand_ins_among(
        self, outputs: list[Tensor], op: str, invocation: Invocation, stand_ins: list[BadValue]
    ) -> list[Tensor]:
        """The results whose non-finite values, if they have any, are stand-ins."""
        bad_inputs = invocation.bad_inputs
        if not bad_inputs:
            return []
        floats = [output for output in outputs if output.is_floating_point()]
        is_shrunk = shrinks(op, floats) or scales_an_infinity_back(op, invocation.args, floats)
        if stand_ins or (is_shrunk and self._meets_an_overflow(bad_inputs)):
            return floats
        if op in _SELECTIONS:
            return []
        return [output for output in floats if _has_swallowed_numbers(op, bad_inputs, output)]

    def _meets_an_overflow(self, bad_inputs: list[BadValue]) -> bool:
        return any(self._trace.overflowed(bad.tensor) for bad in bad_inputs)

    def _stands_in(self, bad: BadValue, invocation: Invocation, outputs: list[Tensor]) -> bool:
        """Whether a bad operand is a stand-in, or acts as one in this call."""
        tensor = bad.tensor
        op = invocation.site.op.rstrip("_")
        if tensor.untyped_storage() in self._stand_ins:
            return True
        if op in BINNINGS and bins_a_bad_value(op, invocation.args, invocation.kwargs):
            return True
        if bad.has_infinity and self._misleads_as_an_infinity(tensor, op, invocation):
            return True
        if not bad.has_nan:
            return False
        if not tensor.dim() and op not in ASSEMBLIES and any(output.numel() > 1 for output in outputs):
            return True  # a scalar that is broadcast concerns more than its own element
        if op in CONTESTS and has_a_nan_among_rivals(op, invocation.args, invocation.kwargs):
            return True
        if self._trace.made_a_nan_in(tensor) and may_decide(op, invocation.args, invocation.kwargs):
            return True
        return self._trace.lost_a_number(tensor) or (op in ORDERINGS and self._is_all_lost(tensor))

    def _misleads_as_an_infinity(self, tensor: Tensor, op: str, invocation: Invocation) -> bool:
        """Whether an infinite operand decides this call by accident. One that was written as a mask is meant to."""
        if op in CONTESTS and not self._trace.is_only_masked(tensor):
            return has_an_infinite_winner(op, invocation.args, invocation.kwargs)
        return self._trace.underflowed(tensor) and has_a_floor_beyond_underflow(op, invocation.args, invocation.kwargs)

    def _is_all_lost(self, tensor: Tensor) -> bool:
        """Whether it is nothing but NaN, as after `x - np.median(x)`, and the batch did not bring it so."""
        origins = self._trace.provenance_of(tensor).nan
        are_inputs = origins and all(origin.kind == "input" for origin in origins)
        is_missing_data = self._trace.was_given_the_batch and are_inputs
        return not is_missing_data and bool(tensor.isnan().all())


def _makes_a_label(op: str, invocation: Invocation) -> bool:
    """Whether a result that is no float comes of the operands' values, and not of their shape or a test for NaN."""
    return not (only_copies_a_shape(op) or asks_for_nan(op, invocation.args))


def _has_swallowed_numbers(op: str, operands: list[BadValue], result: Tensor) -> bool:
    """Whether a greater share of it is bad than of any operand. A row of nothing but NaN reduces to the same share."""
    is_a_reduction = any(_reduces(bad.tensor, result) for bad in operands)
    if (is_pointwise(op) and not is_a_reduction) or all_finite(result):
        return False
    if any(_share_of_bad(result) <= _share_of_bad(bad.tensor) for bad in operands):
        return False
    return bool(result.isnan().any()) or has_a_false_infinity(result, result.requires_grad)


def _reduces(operand: Tensor, result: Tensor) -> bool:
    """Whether the result is a reduction of the operand. It goes by their shapes, which serves for any op."""
    if result.dim() != operand.dim():
        return result.dim() < operand.dim()
    sizes = zip(operand.shape, result.shape, strict=True)
    return result.shape != operand.shape and all(new in (old, 1) for old, new in sizes)


def _share_of_bad(tensor: Tensor) -> Fraction:
    return Fraction(int((~tensor.isfinite()).count_nonzero()), max(tensor.numel(), 1))


def _hides(op: str, stand_ins: list[BadValue], output: Tensor) -> bool:
    """Whether a result depends on the stand-ins and does not show it. One that is NaN itself is left to the rules."""
    if not output.is_floating_point() or op in RANKINGS:
        return True
    if not is_pointwise(op) or any(bad.tensor.dim() > output.dim() for bad in stand_ins):
        return all_finite(output)
    return any((~bad.tensor.isfinite() & output.isfinite()).any() for bad in stand_ins)
