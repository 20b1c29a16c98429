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
from gradguard.rules.samples.births import Births, in_rows
from gradguard.rules.samples.budget import LeftOut
from gradguard.state.batches import named_tensors
from gradguard.state.rows import Rows, length_of


def rows_by(anchor: str | None, batch: Any) -> Rows | None:
    """The batch's rows, if it has an input at this path to tell their number."""
    tensor = next((each for path, each in named_tensors(batch) if path == anchor), None)
    return Rows(batch, count) if tensor is not None and (count := length_of(tensor)) else None


def dropping_edit(batch: Any, plan: Plan, context: RunContext, microbatch: int) -> BatchEdit | None:
    dropped = {row[2] for row in marks.rows_in(plan) if row[:2] == (context.ranks.rank, microbatch)}
    if not dropped:
        return None
    (anchor,) = plan[marks.ROWS]
    if (rows := rows_by(anchor.op, batch)) is None:
        return None
    kept = [row for row in range(rows.count) if row not in dropped]
    own = Plan(frozenset(entry for entry in plan.entries if entry[0] in marks.USES))
    return BatchEdit(rows.taken(kept), _Drop(rows, sorted(dropped), kept, own, context, microbatch).note)


def peculiar_to(rows: list[int], mask: Tensor) -> Tensor:
    """The set elements of these rows, without those in places where another row has one too."""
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
    rows: Rows
    dropped: list[int]
    kept: list[int]
    used: Plan
    context: RunContext
    microbatch: int

    def note(self, findings: PassReport) -> None:
        findings.entries |= self.used.entries
        findings.fidelity = worst_of([findings.fidelity, "partial"])
        rows = tuple((self.context.ranks.rank, self.microbatch, row) for row in self.dropped)
        findings.notes[LeftOut] = LeftOut(rows, self.rows.count)
        findings.mended = [*self._blamed_inputs(), *map(self._renumbered, findings.mended)]
        findings.unmended = [*map(self._renumbered, findings.unmended)]
        findings.gave_up_on = [*map(self._renumbered, findings.gave_up_on)]
        if births := findings.notes.get(Births):
            renumbered = ((site, in_rows(each, len(self.kept))) for site, each in births.items())
            findings.notes[Births] = {
                site: {self.rows.count: {self.kept[row] for row in rows}} for site, rows in renumbered
            }

    def _blamed_inputs(self) -> list[Culprit]:
        blamed = {site.op for site in self.used[marks.BLAMED_INPUT]}
        tensors = named_tensors(self.rows.batch)
        inputs = [(path, each) for path, each in tensors if path in blamed and length_of(each) == self.rows.count]
        return [culprit for each in inputs if (culprit := self._culprit(*each)).count]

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
        """A report speaks of the batch that the user has."""
        if culprit.shape[:1] != (len(self.kept),):
            return culprit
        samples = tuple(self.kept[row] for row in culprit.samples)
        return replace(culprit, samples=samples, shape=(self.rows.count, *culprit.shape[1:]))
