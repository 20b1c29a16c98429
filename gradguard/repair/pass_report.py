"""What one batch's pass found and did, as plain data that keeps no graph alive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from gradguard.records.incident import Culprit, Fidelity, Hop, Site, worst_of
from gradguard.records.reasons import Reason
from gradguard.repair.plan import NOTHING, Plan, PlanEntry, Sites, Use

_Notes = TypeVar("_Notes")


@dataclass
class PassReport:
    """What the rules changed in one pass, what stood in their way, and which faults are left."""

    entries: set[PlanEntry] = field(default_factory=set)
    """The plan's entries that changed an element."""
    fidelity: Fidelity = "exact"
    """The worst among those changes."""
    shares: dict[Site, float] = field(default_factory=dict)
    """Of each used site's elements, how many were changed."""
    errors: list[str] = field(default_factory=list)
    refusals: list[Reason] = field(default_factory=list)
    """Why a rule declined."""
    is_steered: bool = False
    """A non-finite value has made a choice that the gradient depends on, so nothing more may be mended."""
    may_be_steered: bool = False
    """An untraced pass cannot tell, and leaves the step to a traced one."""
    tests_gradients: bool = False
    """The step's own code has tested gradients that a swap may have mended, and might have cleaned their NaNs."""
    has_another_batch: bool = False
    """A `BatchRule` has changed the batch that the pass ran on."""
    notes: dict[Any, Any] = field(default_factory=dict)
    """What a rule's hooks have to tell that rule, under keys of its own."""

    # Only a replay fills in the rest, and most of it only a traced one.
    epsilon: float = 0.0
    """Of the narrowest type that a gradient was computed in."""
    rules: dict[Site, set[str]] = field(default_factory=partial(defaultdict, set))
    """The names of those that acted at each site."""
    mended: list[Culprit] = field(default_factory=list)
    unmended: list[Culprit] = field(default_factory=list)
    path: tuple[Hop, ...] = ()
    carriers: Sites = frozenset()
    """The calls that made a non-finite gradient which reached a parameter, or that might once those are mended."""
    met_a_singular_slope: bool = False
    """Such a gradient began at a mended call, at an element that is live and has a finite value."""
    mask_products: Sites = frozenset()
    """Products with a 0/1 mask that let a NaN through to the loss."""
    forward_took_a_bad_gradient: bool = False
    """Through `autograd.grad`, so that mending a backward pass may cure the loss."""
    is_compiled: bool = False
    """Whether some op would have run inside `torch.compile`."""
    raised_for_a_nan: bool = False
    """Whether the pass ended in an exception that a non-finite value caused."""
    gave_up_on: list[Culprit] = field(default_factory=list)
    """The culprits of a non-finite value that the step found itself, and took no gradient of."""

    @property
    def used(self) -> Plan:
        """The part of the plan that changed something."""
        return Plan(frozenset(self.entries)) if self.entries else NOTHING

    @property
    def matters(self) -> bool:
        """Whether a first pass has anything to tell its step."""
        return bool(self.entries or self.errors or self.is_steered or self.tests_gradients)

    def take(self) -> PassReport:
        """Hand over a copy of what a first pass has found so far, and start afresh."""
        copy = replace(self)
        vars(self).update(vars(PassReport()))
        return copy

    def notes_of(self, kind: type[_Notes]) -> _Notes:
        """The one instance of this class among the notes, made if there is none yet."""
        if kind not in self.notes:
            self.notes[kind] = kind()
        return self.notes[kind]

    def note(self, use: Use, site: Site, fidelity: Fidelity, changed: Tensor) -> None:
        """Record that a rule has changed the elements in this mask."""
        self.entries.add((use, site))
        self.fidelity = worst_of([self.fidelity, fidelity])
        self.shares[site] = max(self.shares.get(site, 0.0), int(changed.count_nonzero()) / max(changed.numel(), 1))


def is_mended_and_steered(passes: Sequence[PassReport]) -> bool:
    """Whether a swap has made a step finite in which a non-finite value made a choice, before or afterwards."""
    return any(report.entries for report in passes) and any(report.is_steered for report in passes)


def is_mended_and_tested(passes: Sequence[PassReport]) -> bool:
    """Whether a swap has hidden a NaN from the step's own test of its gradients."""
    return any(report.entries for report in passes) and any(report.tests_gradients for report in passes)
