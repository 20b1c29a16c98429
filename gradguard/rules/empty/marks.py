"""What the rule Empty puts in a plan.

Only `KEPT` and `ASSUMED` outlast a step, and by themselves they change nothing. A line's callers need not treat its
NaN alike, so a zero is granted to one call at a time, for one step's replays.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradguard.records.incident import Fidelity, Site
from gradguard.repair.plan import Use

CallingLines = tuple[tuple[str, int], ...]
"""The lines on the stack, each as its file and its number."""


def _for_one_step(name: str, intercepts: bool = False) -> Use:
    return Use(name, intercepts, is_swap=False, changes_values=True, needs_replay=True, lasts=False)


KEPT = Use("empty", changes_values=True, needs_replay=True)
"""A mean at this site has been counted as 0."""
ASSUMED = Use("empty_anyway", changes_values=True, needs_replay=True)
"""The same, although its value mattered."""
FOLLOW = _for_one_step("empty_on_trial", intercepts=True)
"""Leave the site's means NaN until backward, and see what the step does with them."""
COUNT_CALL = _for_one_step("empty_call")
"""At an `Occurrence`: it is 0 from the start."""
ASSUME_CALL = _for_one_step("empty_call_anyway")
"""The same, although its value matters."""
ALL_EMPTY = _for_one_step("empty_throughout")
"""At an `Occurrence`: this step's trial has shown that each of its NaNs is over nothing, so no terms need be kept."""
DISTURB = _for_one_step("empty_state")
"""About a `ModuleAttribute`: start from other numbers, to see whether the step depends on it."""
SILENCE = _for_one_step("empty_beside_a_fault")
"""Zero the gradients that another fault spoils, so that two trials can be compared on the rest."""
OTHER_USES = _for_one_step("empty_with_other_uses")
"""Only in reports: some result of the site meets more than sums, so a 0 in the source could change the step."""

USES = (KEPT, ASSUMED, FOLLOW, COUNT_CALL, ASSUME_CALL, ALL_EMPTY, DISTURB, SILENCE, OTHER_USES)
LASTING = {COUNT_CALL: KEPT, ASSUME_CALL: ASSUMED}
"""For each use that zeroes one call, the use by which its site is remembered."""
FIDELITIES: dict[Use, Fidelity] = {COUNT_CALL: "convention", ASSUME_CALL: "approximate"}


@dataclass(frozen=True)
class Occurrence(Site):
    """One call at a site. It names the same call in each batch of a step, and on each rank."""

    callers: CallingLines = ()
    number: int = 0
    """How many calls came there from those callers earlier in the pass."""

    @property
    def site(self) -> Site:
        """The plain site, which does not compare equal to this."""
        return Site(self.op, self.file, self.line, self.end_line, self.column, self.end_column)


@dataclass(frozen=True)
class ModuleAttribute:
    """A plain attribute of one of the model's modules."""

    module: str
    """The module's path in the model."""
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".lstrip(".")
