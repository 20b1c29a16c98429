"""Make the batch without the rows that a plan names, and say what was left out of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradguard.diagnosis.bad_data import indices_at
from gradguard.diagnosis.evidence import MAX_SAMPLES, column_of, rows_of
from gradguard.records.incident import Culprit, worst_of
from gradguard.repair.context import RunContext
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.repair.rule import BatchEdit
from gradguard.rules.samples import marks
from gradguard.rules.samples.births import Births, Born, in_rows
from gradguard.rules.samples.budget import LeftOut
from gradguard.rules.samples.marks import BatchInput, Row
from gradguard.state.batches import named_tensors
from gradguard.state.rows import Rows, length_of


def rows_by(anchor: str | None, batch: Any) -> Rows | None:
    """The batch's rows, if it has an input at this path to tell their number."""
    tensor = next((tensor for path, tensor in named_tensors(batch) if path == anchor), None)
    count = None if tensor is None else length_of(tensor)
    return Rows(batch, count) if count else None


def dropping_edit(batch: Any, plan: Plan, context: RunContext, microbatch: int) -> BatchEdit | None:
    """The batch without the plan's rows. None if it loses none."""
    key = context.ranks.rank, microbatch
    dropped = {row.number for row in plan.subjects(marks.ROW, Row) if row.batch == key}
    if not dropped:
        return None
    (anchor,) = plan.subjects(marks.ROWS, BatchInput)
    if (rows := rows_by(anchor.path, batch)) is None:
        return None
    kept = [number for number in range(rows.count) if number not in dropped]
    used = Plan(frozenset((use, subject) for use, subject in plan.entries if use in marks.USES))
    drop = _Drop(rows, sorted(dropped), kept, used, context, microbatch)
    return BatchEdit(rows.taken(kept), drop.note)


def peculiar_to(rows: list[int], mask: Tensor) -> Tensor:
    """The set elements of these rows, without those in places where any other row has one too."""
    others = mask.clone()
    others[rows] = False
    return mask & ~others.any(0)


def fatal_among(mask: Tensor, dropped: list[int]) -> Tensor:
    """The set elements of the dropped rows. In a row that has both, those that kept rows share are not to blame."""
    fatal = peculiar_to(dropped, mask)
    unexplained = sorted(set(dropped).difference(rows_of(fatal)))
    fatal[unexplained] = mask[unexplained]
    return fatal


@dataclass(frozen=True)
class _Drop:
    """What was left out of one batch."""

    rows: Rows
    dropped: list[int]
    kept: list[int]
    used: Plan
    context: RunContext
    microbatch: int

    def note(self, report: PassReport) -> None:
        """Tell the pass's report of the drop, and give its rows the numbers that they had before."""
        report.entries |= self.used.entries
        report.fidelity = worst_of([report.fidelity, "partial"])
        rows = tuple(Row(self.context.ranks.rank, self.microbatch, number) for number in self.dropped)
        report.notes[LeftOut] = LeftOut(rows, self.rows.count)
        report.mended = [*self._blamed_inputs(), *map(self._renumbered, report.mended)]
        report.unmended = [*map(self._renumbered, report.unmended)]
        report.gave_up_on = [*map(self._renumbered, report.gave_up_on)]
        if births := report.notes.get(Births):
            report.notes[Births] = {site: self._renumbered_births(born) for site, born in births.items()}

    def _blamed_inputs(self) -> list[Culprit]:
        """A culprit for each blamed input that has bad values in this batch's dropped rows."""
        blamed = {source.path for source in self.used.subjects(marks.BLAMED_INPUT, BatchInput)}
        culprits = [
            self._culprit(path, tensor)
            for path, tensor in named_tensors(self.rows.batch)
            if path in blamed and length_of(tensor) == self.rows.count
        ]
        return [culprit for culprit in culprits if culprit.count]

    def _culprit(self, path: str, tensor: Tensor) -> Culprit:
        mask = fatal_among(~tensor.isfinite(), self.dropped)
        rows = rows_of(mask)
        indices = self.context.batch_indices.indices_of(self.rows.batch, self.rows.count, tensor)
        return Culprit(
            "input",
            path,
            count=int(mask.count_nonzero()),
            shape=tuple(mask.shape),
            samples=tuple(rows[:MAX_SAMPLES]),
            microbatch=self.microbatch,
            rule=marks.NAME,
            dataset_indices=indices_at(rows, indices),
            bad_column=column_of(mask),
            rows_are_samples=True,
            origin=Culprit("input", path).place,
        )

    def _renumbered(self, culprit: Culprit) -> Culprit:
        """The culprit with the rows' numbers from before the drop, since a report speaks of the user's batch."""
        if culprit.shape[:1] != (len(self.kept),):
            return culprit
        samples = tuple(self.kept[row] for row in culprit.samples)
        return replace(culprit, samples=samples, shape=(self.rows.count, *culprit.shape[1:]))

    def _renumbered_births(self, born: Born) -> Born:
        return {self.rows.count: {self.kept[row] for row in in_rows(born, len(self.kept))}}
