"""Tell when an untraced pass may have been steered by a bad value, so that it leaves its step to a trace.

Most choices that meet a NaN are harmless: `depth > 0` reads the data as it came, and an `argmax` for the log feeds no
gradient. The first follows from the ops before a line, which a traced pass notes. The second shows in the pass itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import starmap
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from gradguard.diagnosis.choices import READS, Choices, dense_in
from gradguard.diagnosis.faults import fault_in_value
from gradguard.diagnosis.invocation import Heard, Invocation, bad_values, is_pointwise
from gradguard.diagnosis.operations import ASSEMBLIES, REARRANGEMENTS, family
from gradguard.diagnosis.orderings import (
    BINNINGS,
    CONTESTS,
    DISCRETIZERS,
    NAN_TESTS,
    ORDERING_CALLS,
    RANKINGS,
    RANKINGS_WITHOUT_NANS,
    STATISTICS,
    bins_a_bad_value,
    classes_among,
    has_a_false_infinity,
    has_a_floor_beyond_underflow,
    has_an_infinite_winner,
    may_decide,
    scales_an_infinity_back,
    shrinks,
    tests_for_bad_values,
)
from gradguard.diagnosis.sites import call_site
from gradguard.ops import all_finite
from gradguard.records.incident import Site
from gradguard.tensors import floats_in

WATCHED_CALLS = ORDERING_CALLS | DISCRETIZERS | NAN_TESTS | STATISTICS | READS
"""What a pass without a trace must hear."""
_LARGEST_STATISTIC = 1 << 16
_MOST_UNREAD = 256
_KEEP_DATA = REARRANGEMENTS | ASSEMBLIES | family("interpolate grid_sample")
_MAKE_NANS = family("sqrt rsqrt pow log log2 log10 log1p logit acos asin acosh atanh erfinv")
"""Of finite data, outside their domain."""
_HIDE_NANS_IN_FLOATS = RANKINGS | family("sign sgn fmin fmax histc unique")


@dataclass(frozen=True)
class OperandHistory:
    """What kind of ops have made a value."""

    is_computed: bool = False
    """False for data that has at most been rearranged, resampled or rescaled. Each of its NaNs is an element's own."""
    is_shrunk: bool = False
    """Whether an infinity in it may stand for a modest number."""

    def __or__(self, other: OperandHistory) -> OperandHistory:
        return OperandHistory(self.is_computed or other.is_computed, self.is_shrunk or other.is_shrunk)


_DATA = OperandHistory()
_UNKNOWN = OperandHistory(is_computed=True, is_shrunk=True)
"""The worst case, for a site that no traced pass has reached."""


class OperandHistories:
    """Notes the past of each ordering's operands in one traced pass. It reads no value."""

    def __init__(self, by_site: dict[Site, OperandHistory]) -> None:
        self._by_site = by_site
        self._by_memory: WeakKeyDictionary[UntypedStorage, OperandHistory] = WeakKeyDictionary()

    def see(self, heard: Heard, result: Any) -> None:
        """Pass the past of a call's operands on to its results. If the call may decide, note it for the site."""
        op = heard.op.rstrip("_")
        operands = dense_in(heard.tensors)
        past = OperandHistory(is_computed=any(operand.requires_grad for operand in operands))
        for operand in operands:
            past |= self._by_memory.get(operand.untyped_storage(), _DATA)
        if may_decide(heard.op, heard.args, heard.kwargs):
            site = call_site(heard.op)
            self._by_site[site] = self._by_site.get(site, _DATA) | past

        rescales = len(operands) <= 1 and is_pointwise(op) and op not in CONTESTS and op not in _MAKE_NANS
        keeps_data = op in _KEEP_DATA or rescales
        outputs = dense_in(heard.outputs(result))
        past |= OperandHistory(is_computed=not keeps_data, is_shrunk=shrinks(op, outputs))
        for output in outputs:
            self._by_memory[output.untyped_storage()] = past


class Statistics:
    """A pass's sums and maxima. They are read together and late, since that waits for the device."""

    def __init__(self) -> None:
        self._values: list[tuple[Tensor, bool]] = []
        """Those not yet read, each with whether it requires a gradient."""
        self._has_found_one = False

    def add(self, op: str, result: Any) -> None:
        """Keep a call's result for later, if it is a statistic."""
        if op in STATISTICS:
            small = (tensor for tensor in floats_in(result) if tensor.numel() <= _LARGEST_STATISTIC)
            self._values += [(tensor.detach(), tensor.requires_grad) for tensor in small]
            if len(self._values) > _MOST_UNREAD:
                self.any_is_falsely_infinite()  # to let go of the tensors; the answer is remembered

    def any_is_falsely_infinite(self) -> bool:
        """Whether any so far is an infinity that has swallowed finite numbers. It waits for the device."""
        unread = self._values
        self._values = []
        if not all_finite([values for values, _ in unread]):
            self._has_found_one |= any(starmap(has_a_false_infinity, unread))
        return self._has_found_one


class ChoiceWatch:
    """Watches one untraced pass for choices that a bad value may have made.

    It must hear `WATCHED_CALLS`, and every call once `choices` is following any.
    """

    def __init__(self, operand_histories: dict[Site, OperandHistory], choices: Choices, statistics: Statistics) -> None:
        self._operand_histories = operand_histories
        self._choices = choices
        self._statistics = statistics
        self._has_overflowed = False
        self._has_scaled_it_back = False

    def needs_a_trace(self) -> bool:
        return self._choices.steering is not None or self._statistics.any_is_falsely_infinite()

    def see_swapped(self, invocation: Invocation, outputs: list[Tensor]) -> None:
        """Note whether a call at a swapped site has overflowed, or has scaled an overflow back to a modest number."""
        if not self._has_overflowed:
            faults = (fault_in_value(invocation, bad.tensor) for bad in bad_values(outputs))
            self._has_overflowed = "overflow" in faults
        if self._has_overflowed and not self._has_scaled_it_back:
            op = invocation.site.op.rstrip("_")
            self._has_scaled_it_back = scales_an_infinity_back(op, invocation.args, outputs)

    def overhear(self, heard: Heard) -> Callable[[Any], None]:
        """Note whether a call chooses by a bad value. Call before it runs, and give its result to what this returns.

        The operands are read first, because an op that works in place overwrites them.
        """
        op = heard.op.rstrip("_")
        meets_nan = meets_overflow = meets_infinity = False
        decides = may_decide(heard.op, heard.args, heard.kwargs)
        site = call_site(heard.op) if decides and meets_a_bad_value(heard) else None
        if site is not None:
            past = self._operand_histories.get(site, _UNKNOWN)
            bad_operands = bad_values(floats_in(heard.tensors))
            nans = [bad.tensor for bad in bad_operands if bad.has_nan]
            meets_others = (op in CONTESTS or op in BINNINGS) and op not in RANKINGS_WITHOUT_NANS
            # A gap in the data may decide about its own element, as in `depth > 0`.
            is_own = not (past.is_computed or meets_others or any(tensor.isnan().all() for tensor in nans))
            meets_nan = _has_a_literal_nan(heard) or (bool(nans) and not is_own)
            if any(bad.has_infinity for bad in bad_operands):
                is_shrunk = past.is_shrunk or self._has_scaled_it_back
                meets_overflow = self._has_overflowed and (is_shrunk or op in DISCRETIZERS)
                meets_infinity = _may_be_misled_by_an_infinity(op, heard, past)
        if self._has_overflowed and tests_for_bad_values(op, heard.args) and meets_a_bad_value(heard):
            site = call_site(heard.op)
            meets_overflow = True

        def after(result: Any) -> None:
            results = result if heard.target is None else heard.target
            outputs = dense_in(results)
            self._choices.see(op, (heard.args, heard.kwargs), results)
            self._statistics.add(op, result)
            if not site:
                return
            self._choices.made_up_labels.add(site, classes_among(op, outputs, meets_nan))
            if meets_overflow or (meets_infinity and op not in CONTESTS):
                self._choices.add(site, outputs)
            elif meets_nan or meets_infinity:
                hiding = [output for output in outputs if op in _HIDE_NANS_IN_FLOATS or not output.is_floating_point()]
                self._choices.add(site, hiding)

        return after


def _may_be_misled_by_an_infinity(op: str, heard: Heard, past: OperandHistory) -> bool:
    """Whether an infinite operand may change this call's choice.

    It errs towards yes: only a trace tells a missing label from a mask, and an underflow from a true zero.
    """
    if op in CONTESTS:
        return has_an_infinite_winner(op, heard.args, heard.kwargs)
    if op in BINNINGS:
        return bins_a_bad_value(op, heard.args, heard.kwargs)
    is_a_learned_logarithm = past.is_shrunk and heard.tensors[0].requires_grad
    return is_a_learned_logarithm and has_a_floor_beyond_underflow(op, heard.args, heard.kwargs)


def meets_a_bad_value(heard: Heard) -> bool:
    """Whether an operand is a NaN literal or a tensor that is not finite. It waits for the device."""
    return _has_a_literal_nan(heard) or not all_finite(floats_in(heard.tensors))


def _has_a_literal_nan(heard: Heard) -> bool:
    return any(isinstance(value, float) and math.isnan(value) for value in (*heard.args, *heard.kwargs.values()))
