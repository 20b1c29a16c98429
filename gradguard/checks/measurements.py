"""What one scan shows of a step, and what the swaps did in it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gradguard.records.incident import DAMAGE, Fidelity, Site, is_a_non_finite_result, worst_of
from gradguard.repair.pass_report import PassReport


@dataclass(frozen=True)
class Mends:
    """What swaps have changed in a step."""

    sites: tuple[Site, ...] = ()
    fidelity: Fidelity = "exact"
    """The worst among the changes."""
    shares: Mapping[Site, float] = field(default_factory=dict)
    """Of each site's elements on this rank, how many were changed."""

    @staticmethod
    def in_passes(reports: Iterable[PassReport]) -> Mends:
        mends = NO_MENDS
        for report in reports:
            mends |= Mends(report.used.swapped, report.fidelity, report.shares)
        return mends

    def __or__(self, later: Mends) -> Mends:
        sites = tuple(dict.fromkeys((*self.sites, *later.sites)))
        return Mends(sites, worst_of([self.fidelity, later.fidelity]), {**self.shares, **later.shares})


NO_MENDS = Mends()


@dataclass(slots=True)
class Measurements:
    """This rank's until the vote. After it the same on every rank, but for `norms` and the mends' shares."""

    norms: Sequence[float]
    """Of each parameter's gradient, at the loss scale. Empty if the scan has failed."""
    saw_huge_values: bool
    """Some value is not finite, or its square is not. That can ruin an optimizer's state."""
    is_audit: bool = False
    """Whether the scan took in the weights and the optimizer state."""
    has_totals: bool = False
    """Whether `loss` and `gradient_norm` were asked for."""
    loss: float = math.nan
    gradient_norm: float = math.nan

    symptoms: tuple[str, ...] = ()
    symptoms_by_rank: Sequence[tuple[str, ...]] = ()
    """Filled in by the vote, if there are any."""
    mends: Mends = NO_MENDS
    is_scaled: bool = False
    """Whether the loss scale is above 1. Known only where something is not finite."""
    is_unchecked: bool = False
    """A check has failed with an error."""
    is_unproven: bool = False
    """The gradients may be wrong though finite, as when a swap's proof has failed with an error."""

    @property
    def non_finite(self) -> tuple[str, ...]:
        """The symptoms that a repair might cure."""
        return tuple(filter(is_a_non_finite_result, self.symptoms))

    @property
    def damage(self) -> tuple[str, ...]:
        """The symptoms that earlier steps have left."""
        return tuple(symptom for symptom in self.symptoms if symptom in DAMAGE)

    def first_rank_with(self, symptoms: Iterable[str]) -> int:
        """The first that noticed one of these. If none did by itself, 0."""
        wanted = set(symptoms)
        return next((rank for rank, own in enumerate(self.symptoms_by_rank) if wanted.intersection(own)), 0)
