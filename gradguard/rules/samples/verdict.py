"""What the proof can conclude about a batch's rows, and so why no row is dropped."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from gradguard.records.reasons import Reason


class RowVerdict(Enum):
    """Each but `SAMPLES` is a refusal, and has its reason for a value."""

    SAMPLES = None
    NODES = Reason("rows_are_graph_nodes", "no row was dropped, since the rows are a graph's nodes")
    ORDERED = Reason(
        "row_order_matters", "no row was dropped, since their order matters to the step, as if they were time"
    )
    INDEXED = Reason("rows_picked_by_position", "no row was dropped, since the step may pick rows by their position")
    TOTALS = Reason(
        "stale_row_total",
        "no row was dropped, since the step reads a value that may be a total of the rows, which would be stale",
    )
    TWO_SETS = Reason(
        "unpaired_row_sets",
        "no row was dropped, since the step reads two sets of that length, and no trial shows that it pairs them",
    )
    TOO_FEW = Reason("too_few_rows_left", "no row was dropped, since too few are left to show that rows are samples")
    UNCLEAR = Reason(
        "row_trial_inconclusive",
        "no row was dropped, since a trial did not show that the rows are samples and the others sound",
    )
    NO_BATCH = Reason("batch_not_visible", "no sample was dropped, since the guard sees no batch that has the bad rows")
    NONE_LEFT = Reason("no_rows_left", "no sample was dropped, since a batch would have none left")
    EXCHANGED = Reason(
        "ranks_need_equal_batches",
        "no sample was dropped, since the ranks exchange tensors that need batches of one size",
    )

    @property
    def reason(self) -> Reason:
        assert self.value is not None, "only a refusal has a reason"
        return self.value

    @property
    def rows_are_samples(self) -> bool | None:
        """None where the verdict leaves that open."""
        return {RowVerdict.SAMPLES: True, RowVerdict.NODES: False, RowVerdict.ORDERED: False}.get(self)


class DropRefused(Exception):
    """The proof has failed, on all ranks alike."""

    def __init__(self, verdict: RowVerdict, details: Sequence[Reason] = ()) -> None:
        super().__init__(verdict.reason.text)
        self.verdict = verdict
        self.reasons = [verdict.reason, *details]
        """The last says the most."""
