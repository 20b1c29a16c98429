"""How a value depends on means over nothing, and which ops make their value matter to the gradient."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradguard.diagnosis.operations import ASSEMBLIES, CONTRACTIONS, REARRANGEMENTS, SUMS, Operation
from gradguard.records.reasons import Reason
from gradguard.rules.empty import refusals
from gradguard.rules.empty.means import FollowedMean

_ADDITIVE = REARRANGEMENTS | ASSEMBLIES | SUMS | {"add", "sub"}
_PRODUCTS = CONTRACTIONS | {"mul", "div"}


@dataclass
class Dependence:
    """How a value depends on means over nothing."""

    linear: set[FollowedMean] = field(default_factory=set)
    """The means that have met only sums and constant factors."""
    other: dict[FollowedMean, Reason] = field(default_factory=dict)
    """The rest, each with the first thing on its way that is no sum and no constant factor."""
    carried: set[FollowedMean] = field(default_factory=set)
    """Those among `other` whose NaN may still be in the value."""
    handled: set[FollowedMean] = field(default_factory=set)
    """Those that were tested for NaN on the way, or went through an op that leaves NaN out."""
    is_summed: bool = False
    """Until it is, these are a mean's weights, and their product with learned terms is the mean itself."""
    as_zero: Tensor | None = None
    """For a whole storage: what its NaNs would be. It is NaN itself wherever that is not known."""

    @property
    def means(self) -> frozenset[FollowedMean]:
        return frozenset(self.linear | self.other.keys())

    def add(self, more: Dependence) -> None:
        """Take in another value's dependence. A mean that is in `other` already keeps its doubt."""
        self.linear |= more.linear
        self.other = more.other | self.other
        self.carried |= more.carried
        self.handled |= more.handled
        self.is_summed |= more.is_summed

    def spoil(self, doubt: Reason) -> None:
        """The linear means have met something that makes their value matter."""
        self.other = dict.fromkeys(self.linear, doubt) | self.other
        self.carried |= self.linear
        self.linear = set()
        self.as_zero = None

    def meet_a_test_for_nan(self) -> None:
        for mean in self.means:
            mean.is_tested = True
        self.handled |= self.linear | self.carried


def nonlinearity_of(
    op: Operation, leaves: list[Any], kwargs: dict[str, Any], carriers: list[Tensor], is_summed: bool
) -> Reason | None:
    """What makes this op's gradient, or its result's, depend on the values of `carriers`.

    Args:
        leaves: All of its arguments.
        carriers: Those of them that depend linearly on a mean.
    """
    if not carriers:
        return None
    if op.name not in _ADDITIVE | _PRODUCTS or "out" in kwargs or kwargs.get("rounding_mode"):
        return refusals.NONLINEAR_OP.format(op=op.name)
    if op.name in _ADDITIVE:
        return None
    if op.name == "div" and (op.is_reflected or carriers[0] is not leaves[0] or len(carriers) > 1):
        return refusals.DIVISOR
    if len(carriers) > 1:
        return refusals.PRODUCT_OF_MEANS
    if is_summed and any(getattr(leaf, "requires_grad", False) and leaf is not carriers[0] for leaf in leaves):
        return refusals.LEARNED_FACTOR
    return None
