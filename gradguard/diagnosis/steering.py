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
    """Of one traced pass."""

    def __init__(self, trace: ForwardTrace, choices: Choices) -> None:
        self._trace = trace
        self._choices = choices
        self._stand_ins: WeakSet[UntypedStorage] = WeakSet()

    def distrust(self, tensors: list[Tensor]) -> None:
        """Take the non-finite values in these for stand-ins, as those of an inner backward pass are."""
        self._stand_ins.update(each.untyped_storage() for each in tensors if not all_finite(each))

    @torch.no_grad()  # or a checkpointed block would save more tensors than its recomputation does
    def see(self, invocation: Invocation, result: Any) -> None:
        bad_inputs = invocation.bad_inputs
        if self._choices.steering or not (bad_inputs or invocation.bad_literals or self._choices):
            return
        op = invocation.site.op.rstrip("_")
        results = result if invocation.target is None else invocation.target
        self._choices.see(op, (invocation.args, invocation.kwargs), results)
        outputs = dense_in(results)
        if bad_inputs:
            classes = classes_among(op, outputs, any(each.has_nan for each in bad_inputs))
            self._choices.made_up_labels.add(invocation.site, classes)
        floats = [each for each in outputs if each.is_floating_point()]
        stand_ins = [each for each in bad_inputs if self._stands_in(each, invocation, outputs)]
        orders_a_nan = op in ORDERINGS and any(map(math.isnan, invocation.bad_literals))
        is_a_test = tests_for_bad_values(op, invocation.args)
        drops_an_overflow = is_a_test and any(self._trace.holds_an_overflow(each.tensor) for each in bad_inputs)
        if orders_a_nan or drops_an_overflow:
            self._choices.add(invocation.site, outputs)
        elif stand_ins and op in ORDERINGS:
            self._choices.add(invocation.site, [each for each in outputs if _hides(op, stand_ins, each)])
        elif stand_ins and op not in _SELECTIONS and is_pointwise(op):  # as `x / inf` does
            infinite = [each for each in stand_ins if each.has_infinity]
            self._choices.add(invocation.site, [each for each in floats if _hides(op, infinite, each)])
        elif stand_ins and op not in _SELECTIONS and op not in NAN_TESTS and _makes_a_label(op, invocation):
            counts = (each for each in floats if not each.requires_grad and all_finite(each))  # as `histc` gives
            self._choices.add(invocation.site, floats if op.startswith("unique") else [*counts])
        if (
            op not in ORDERINGS
            and _makes_a_label(op, invocation)
            and (stand_ins or self._meets_an_overflow(bad_inputs))
        ):
            self._choices.add(invocation.site, [each for each in outputs if not is_dense_float(each)])
        is_shrunk = bad_inputs and (shrinks(op, floats) or scales_an_infinity_back(op, invocation.args, floats))
        if stand_ins or (is_shrunk and self._meets_an_overflow(bad_inputs)):
            self.distrust(floats)
        elif bad_inputs and op not in _SELECTIONS:
            self.distrust([each for each in floats if _has_swallowed_numbers(op, bad_inputs, each)])

    def _meets_an_overflow(self, bad_inputs: list[BadValue]) -> bool:
        return any(self._trace.overflowed(each.tensor) for each in bad_inputs)

    def _stands_in(self, bad: BadValue, invocation: Invocation, outputs: list[Tensor]) -> bool:
        tensor, op = bad.tensor, invocation.site.op.rstrip("_")
        if tensor.untyped_storage() in self._stand_ins:
            return True
        if op in BINNINGS and bins_a_bad_value(op, invocation.args, invocation.kwargs):
            return True
        if bad.has_infinity and self._misleads_as_an_infinity(tensor, op, invocation):
            return True
        if not bad.has_nan:
            return False
        if not tensor.dim() and op not in ASSEMBLIES and any(each.numel() > 1 for each in outputs):
            return True
        if op in CONTESTS and has_a_nan_among_rivals(op, invocation.args, invocation.kwargs):
            return True
        if self._trace.made_a_nan_in(tensor) and may_decide(op, invocation.args, invocation.kwargs):
            return True
        return self._trace.lost_a_number(tensor) or (op in ORDERINGS and self._is_all_lost(tensor))

    def _misleads_as_an_infinity(self, tensor: Tensor, op: str, invocation: Invocation) -> bool:
        """One that the code has put there, as a mask, is meant to decide."""
        if op in CONTESTS and not self._trace.is_only_masked(tensor):
            return has_an_infinite_winner(op, invocation.args, invocation.kwargs)
        return self._trace.underflowed(tensor) and has_a_floor_beyond_underflow(op, invocation.args, invocation.kwargs)

    def _is_all_lost(self, tensor: Tensor) -> bool:
        """Whether it is nothing but NaN, as after `x - np.median(x)`, and the batch did not bring it so."""
        origins = self._trace.provenance_of(tensor).nan
        is_missing_data = self._trace.was_given_the_batch and origins and all(each.kind == "input" for each in origins)
        return not is_missing_data and bool(tensor.isnan().all())


def _makes_a_label(op: str, invocation: Invocation) -> bool:
    """Whether a result that is no float comes of the operands' values, and not of their shape or a test for NaN."""
    return not (only_copies_a_shape(op) or asks_for_nan(op, invocation.args))


def _has_swallowed_numbers(op: str, operands: list[BadValue], result: Tensor) -> bool:
    """Whether a greater share of it is bad than of any operand. A row of nothing but NaN reduces to the same share."""
    is_a_reduction = any(_reduces(each.tensor, result) for each in operands)
    if (is_pointwise(op) and not is_a_reduction) or all_finite(result):
        return False
    if any(_share_of_bad(result) <= _share_of_bad(each.tensor) for each in operands):
        return False
    return bool(result.isnan().any()) or has_a_false_infinity(result, result.requires_grad)


def _reduces(operand: Tensor, result: Tensor) -> bool:
    """By their shapes, which serves for any op."""
    if result.dim() != operand.dim():
        return result.dim() < operand.dim()
    return result.shape != operand.shape and all(
        new in (old, 1) for old, new in zip(operand.shape, result.shape, strict=True)
    )


def _share_of_bad(tensor: Tensor) -> Fraction:
    return Fraction(int((~tensor.isfinite()).count_nonzero()), max(tensor.numel(), 1))


def _hides(op: str, stand_ins: list[BadValue], output: Tensor) -> bool:
    """Whether a result depends on them and does not show it. One that is NaN itself is left to the rules."""
    if not output.is_floating_point() or op in RANKINGS:
        return True
    if not is_pointwise(op) or any(each.tensor.dim() > output.dim() for each in stand_ins):
        return all_finite(output)
    return any((~each.tensor.isfinite() & output.isfinite()).any() for each in stand_ins)
