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
    phrase: str
    mask: Tensor
    """The result's elements that are over nothing. Each is NaN."""
    is_summed: bool = True
    """False where the division comes first, as in `(x * (mask / mask.sum())).sum()`."""


def may_be_a_mean(invocation: Invocation) -> bool:
    name = operation_of(invocation.function).name
    return name in ("div", "mul") or _is_fused(name)


def _is_fused(name: str) -> bool:
    return name in ("mean", "nanmean") or losses.is_loss(name)


class Candidate:
    """A call that may turn out to be such a mean. Make it just before the op runs."""

    def __init__(self, invocation: Invocation, ledger: Ledger) -> None:
        self._invocation, self._ledger, self._op = invocation, ledger, operation_of(invocation.function)
        named = [invocation.kwargs[key] for key in ("input", "other") if key in invocation.kwargs]
        self._values = [*invocation.args, *named][:2]
        self._terms = [self._terms_of(each) for each in self._values] if self._op.name in ("div", "mul") else []

    def _terms_of(self, value: Any) -> Terms | None:
        original: Any = self._invocation.target if value is self._invocation.target_before else value
        return self._ledger.of(original) if is_dense(original) else None

    @torch.no_grad()
    def emptiness_of(self, result: Any) -> Emptiness | None:
        name, invocation = self._op.name, self._invocation
        is_fused = _is_fused(name)
        if not (is_fused or len(self._terms) == 2) or not is_dense_float(result) or all_finite(result):
            return None
        if not is_fused:
            found = None if invocation.kwargs.get("rounding_mode") else self._of_a_quotient(result)
        elif not (self._values and is_dense(self._values[0])):
            found = None
        elif not self._values[0].numel():
            found = Emptiness(self._by_a_mask_or("the input is empty"), result.isnan())
        elif name == "nanmean":
            options = {key: value for key, value in invocation.kwargs.items() if key in ("dim", "keepdim")}
            counts = (~self._values[0].isnan()).float().nansum(*invocation.args[1:], **options)
            found = Emptiness("every value is NaN", counts == 0)
        else:
            phrase = losses.emptiness_of(name, invocation.args, invocation.kwargs, self._live_weights())
            found = Emptiness(phrase, result.isnan()) if phrase and not result.dim() else None
        if found is None or not found.mask.any():
            return None
        return found if all_set(found.mask) else Emptiness(f"{found.phrase} in places", found.mask, found.is_summed)

    def _live_weights(self) -> Tensor | None:
        """Weights that were scaled by an infinite total are zero too, but their terms are not gone."""
        weight = self._invocation.kwargs.get("weight")
        if weight is None or not all_finite(weight):
            return None
        return (weight != 0) | live_in(self._ledger.of(weight))

    def _of_a_quotient(self, result: Tensor) -> Emptiness | None:
        pairs = list(zip(self._values, self._terms, strict=True))
        is_product = self._op.name == "mul"
        if self._op.is_reflected or (is_product and self._terms[0] and self._terms[0].is_inverse):
            pairs.reverse()
        (total, terms), (count, counted) = pairs
        if terms is None or terms.is_inverse or is_product != bool(counted and counted.is_inverse):
            return None
        if counted is not None:
            is_zero = ((count.isinf() if is_product else count == 0) & ~live_in(counted)).to(result.device)
            phrase = _EMPTY_MASK if counted.is_plain else "the total weight is zero"
        elif isinstance(count, Real) and count == 0:
            is_zero, phrase = torch.ones_like(result, dtype=torch.bool), self._by_a_mask_or("the count is zero")
        else:
            return None
        if not (terms.is_reduced or (counted.is_total if counted else isinstance(count, Integral))):
            return None
        has_nothing = ((total == 0) & ~live_in(terms, counted)).to(result.device)
        phrase = losses.ALL_IGNORED if terms.sums_labels else phrase
        return Emptiness(phrase, result.isnan() & is_zero & has_nothing, terms.is_reduced)

    def _by_a_mask_or(self, phrase: str) -> str:
        return _EMPTY_MASK if self._ledger.saw_an_empty_mask else phrase
