"""Why no row is dropped."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from gradguard.records.reasons import Reason


class Verdict(Enum):
    SAMPLES = ""
    NODES = "no row was dropped, since the rows are a graph's nodes"
    ORDERED = "no row was dropped, since their order matters to the step, as if they were time"
    INDEXED = "no row was dropped, since the step may pick rows by their position"
    TOTALS = "no row was dropped, since the step reads a value that may be a total of the rows, which would be stale"
    TWO_SETS = "no row was dropped, since the step reads two sets of that length, and no trial shows that it pairs them"
    TOO_FEW = "no row was dropped, since too few are left to show that rows are samples"
    UNCLEAR = "no row was dropped, since a trial did not show that the rows are samples and the others sound"
    NO_BATCH = "no sample was dropped, since the guard sees no batch that has the bad rows"
    NONE_LEFT = "no sample was dropped, since a batch would have none left"
    EXCHANGED = "no sample was dropped, since the ranks exchange tensors that need batches of one size"

    @property
    def reason(self) -> Reason:
        return Reason(f"rows_{self.name.lower()}", self.value)

    @property
    def rows_are_samples(self) -> bool | None:
        return {Verdict.SAMPLES: True, Verdict.NODES: False, Verdict.ORDERED: False}.get(self)


class Refused(Exception):
    """The proof has failed, on all ranks alike."""

    def __init__(self, verdict: Verdict, details: Sequence[Reason] = ()) -> None:
        super().__init__(verdict.value)
        self.verdict = verdict
        self.reasons = [verdict.reason, *details]
        """The last says the most."""
