"""Recognise a mean over nothing: a sum with no live term, over a count or a total weight of zero."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis import losses
from gradguard.diagnosis.invocation import Invocation
from gradguard.diagnosis.ledger import Ledger
from gradguard.diagnosis.operations import operation_of
from gradguard.diagnosis.terms import Terms, live_in
from gradguard.ops import all_finite
from gradguard.tensors import all_set, is_dense, is_dense_float

_EMPTY_MASK = "the mask is empty"


@dataclass(frozen=True)
class Emptiness:
    """Where a call has averaged over nothing, with a phrase for the report that says why."""

    phrase: str
    mask: Tensor
    """The result's elements that are over nothing. Each is NaN."""
    is_summed: bool = True
    """False where the division comes first, as in `(x * (mask / mask.sum())).sum()`."""


def may_be_a_mean(invocation: Invocation) -> bool:
    name = operation_of(invocation.function).name
    return name in ("div", "mul") or _is_fused(name)


def _is_fused(name: str) -> bool:
    """Whether this one op both sums and divides."""
    return name in ("mean", "nanmean") or losses.is_loss(name)


class Candidate:
    """A call that may turn out to be such a mean. Make it just before the op runs."""

    def __init__(self, invocation: Invocation, ledger: Ledger) -> None:
        self._invocation = invocation
        self._ledger = ledger
        self._op = operation_of(invocation.function)
        named = [invocation.kwargs[key] for key in ("input", "other") if key in invocation.kwargs]
        self._values = [*invocation.args, *named][:2]
        self._terms = [self._terms_of(value) for value in self._values] if self._op.name in ("div", "mul") else []

    def _terms_of(self, value: Any) -> Terms | None:
        """An operand's terms, or None for a number. The ledger knows an overwritten operand, and not its copy."""
        original: Any = self._invocation.target if value is self._invocation.target_before else value
        return self._ledger.of(original) if is_dense(original) else None

    @torch.no_grad()
    def emptiness_of(self, result: Any) -> Emptiness | None:
        """Where the call's result is a mean over nothing, or None if it is nowhere."""
        is_fused = _is_fused(self._op.name)
        if not (is_fused or len(self._terms) == 2) or not is_dense_float(result) or all_finite(result):
            return None
        found = self._of_a_fused_mean(result) if is_fused else self._of_a_quotient(result)
        if found is None or not found.mask.any():
            return None
        return found if all_set(found.mask) else Emptiness(f"{found.phrase} in places", found.mask, found.is_summed)

    def _of_a_fused_mean(self, result: Tensor) -> Emptiness | None:
        """The emptiness of a `mean`, a `nanmean` or a loss."""
        invocation = self._invocation
        if not (self._values and is_dense(self._values[0])):
            return None
        if not self._values[0].numel():
            return Emptiness(self._by_a_mask_or("the input is empty"), result.isnan())
        if self._op.name == "nanmean":
            options = {key: value for key, value in invocation.kwargs.items() if key in ("dim", "keepdim")}
            counts = (~self._values[0].isnan()).float().nansum(*invocation.args[1:], **options)
            return Emptiness("every value is NaN", counts == 0)
        phrase = losses.emptiness_of(self._op.name, invocation.args, invocation.kwargs, self._live_weights())
        return Emptiness(phrase, result.isnan()) if phrase and not result.dim() else None

    def _live_weights(self) -> Tensor | None:
        """The mask of a loss's live weights, if it has finite ones.

        Weights that were scaled by an infinite total are zero too, but their terms are not gone.
        """
        weight = self._invocation.kwargs.get("weight")
        if weight is None or not all_finite(weight):
            return None
        return (weight != 0) | live_in(self._ledger.of(weight))

    def _of_a_quotient(self, result: Tensor) -> Emptiness | None:
        """The emptiness of `total / count`, or of `total * (1 / count)` in either order."""
        if self._invocation.kwargs.get("rounding_mode"):
            return None
        pairs = list(zip(self._values, self._terms, strict=True))
        is_product = self._op.name == "mul"
        if self._op.is_reflected or (is_product and self._terms[0] and self._terms[0].is_inverse):
            pairs.reverse()
        (total, total_terms), (count, count_terms) = pairs
        is_count_inverted = bool(count_terms and count_terms.is_inverse)
        if total_terms is None or total_terms.is_inverse or is_product != is_count_inverted:
            return None

        if count_terms is not None:
            looks_zero = count.isinf() if is_product else count == 0
            is_zero = (looks_zero & ~live_in(count_terms)).to(result.device)
            phrase = _EMPTY_MASK if count_terms.is_plain else "the total weight is zero"
        elif isinstance(count, Real) and count == 0:
            is_zero = torch.ones_like(result, dtype=torch.bool)
            phrase = self._by_a_mask_or("the count is zero")
        else:
            return None

        # A 0/0 is a mean only if something was summed or counted.
        divides_by_a_count = count_terms.is_total if count_terms else isinstance(count, Integral)
        if not (total_terms.is_reduced or divides_by_a_count):
            return None
        has_nothing = ((total == 0) & ~live_in(total_terms, count_terms)).to(result.device)
        if total_terms.sums_labels:
            phrase = losses.ALL_IGNORED
        return Emptiness(phrase, result.isnan() & is_zero & has_nothing, total_terms.is_reduced)

    def _by_a_mask_or(self, phrase: str) -> str:
        """This phrase, unless a mask has selected nothing in this pass, which says more."""
        return _EMPTY_MASK if self._ledger.saw_an_empty_mask else phrase
