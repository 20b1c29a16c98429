"""What one batch's pass found and did, as plain data that keeps no graph alive."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torch import Tensor

from gradguard.diagnosis.culprits import Birth
from gradguard.diagnosis.graph import Tape
from gradguard.diagnosis.trace import Trace
from gradguard.incident import Culprit, Hop, Rule, Site
from gradguard.repair.mending import Cause, Mend
from gradguard.repair.selection import only_takes_a_view
from gradguard.repair.swaps import NOTHING, Plan


@dataclass
class Findings:
    used: Plan = NOTHING
    """The swaps that changed an element."""
    errors: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    shares: dict[Site, float] = field(default_factory=dict)
    """Of each used site's elements, how many were changed."""
    needs_all_ranks: bool = False
    """A proof was put off, because it takes extra backward passes that one rank cannot run alone."""

    # Only a traced pass fills in the rest.
    rules: dict[Site, set[Rule]] = field(default_factory=dict)
    mended: list[Culprit] = field(default_factory=list)
    unmended: list[Culprit] = field(default_factory=list)
    is_compiled: bool = False
    """Whether some op would have run inside `torch.compile`."""
    raised_for_a_nan: bool = False
    path: tuple[Hop, ...] = ()
    worth_trying: Plan = NOTHING
    forward_took_a_bad_gradient: bool = False
    """Through `autograd.grad`, so that mending a backward pass may cure the loss."""

    @property
    def matter(self) -> bool:
        """Of an untraced pass."""
        return self.used is not NOTHING or bool(self.errors) or self.needs_all_ranks

    def taken(self) -> Findings:
        """A copy of what an untraced pass has found so far, which starts afresh."""
        copy = replace(self)
        self.used, self.errors, self.shares, self.needs_all_ranks = NOTHING, [], {}, False
        return copy

    def note_share(self, site: Site, changed: Tensor) -> None:
        self.shares[site] = max(self.shares.get(site, 0.0), int(changed.count_nonzero()) / max(changed.numel(), 1))


def explain(mend: Mend, tape: Tape, trace: Trace) -> Birth:
    """Name the rule behind a mend, and the selection that discarded its elements."""
    if mend.rule is not None:
        return Birth(mend.mask, mend.rule)

    def covers(cause: Cause) -> bool:
        return cause.dead.numel() == mend.mask.numel() and bool(cause.dead.flatten()[mend.mask.flatten()].all())

    def met_a_bad_value(cause: Cause) -> bool:
        return cause.node in tape.calls and trace.records[tape.calls[cause.node]].has_bad_input

    # Dead elements stay dead through later selections, so of several that fit, the first is the one that did it.
    ranked = [
        *(cause for cause in mend.causes if covers(cause)),
        *(cause for cause in mend.causes if met_a_bad_value(cause) and not only_takes_a_view(cause.node)),
        *(cause for cause in reversed(mend.causes) if not only_takes_a_view(cause.node)),
        *reversed(mend.causes),
    ]
    if ranked and ranked[0].planted:
        return Birth(mend.mask, "planted")
    return Birth(mend.mask, "discarded", tape.site_of(ranked[0].node) if ranked else None)
