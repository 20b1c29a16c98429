"""The rows that a step's culprits point to, over its batches on all ranks. Trials decide which of them are bad."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradguard.diagnosis.culprits import culprit_at
from gradguard.diagnosis.evidence import rows_of
from gradguard.ops import all_finite
from gradguard.records.incident import Culprit, Site
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan, Use
from gradguard.repair.rule import SearchState
from gradguard.rules.samples import marks
from gradguard.rules.samples.births import Births, in_rows
from gradguard.rules.samples.dropping import rows_by
from gradguard.rules.samples.marks import BatchInput, BatchKey, Row
from gradguard.state.batches import named_tensors
from gradguard.state.rows import Rows, length_of


@dataclass(frozen=True)
class Suspect:
    """The NaNs of one input, or its infinities, or what one op has made."""

    place: str
    kind: Use
    """`BLAMED_OP` for an op, and for an input the key of `marks.CHECKS` that finds its bad values."""
    source: Site | BatchInput
    rows: dict[Row, int]
    """For each row, how many of its batch share its rarest gap. A common one is likelier to be handled."""

    @property
    def is_an_op(self) -> bool:
        return self.kind == marks.BLAMED_OP


Finder = Callable[[BatchKey, Rows], Iterable[Suspect]]
"""Gives the suspects in one of this rank's batches."""


class StepRows:
    """The rows of a step's batches on all ranks, and the suspects among them.

    Make it on all ranks together. All but `own` is the same on each.
    """

    def __init__(self, search: SearchState, anchors: Iterable[str | None], find: Finder) -> None:
        """`anchors` are this rank's candidates for `anchor`. The first one of the first rank that has any is taken."""
        rank = search.context.ranks.rank
        self.anchor = _first(search.gather(_first(anchors)))
        """The path of an input whose length is the number of rows."""
        by_position = enumerate(rows_by(self.anchor, batch) for batch in search.batches)
        self.own = {(rank, index): rows for index, rows in by_position if rows}
        """This rank's batches that have that input."""
        self.counts: dict[BatchKey, int] = {}
        self.layouts: dict[BatchKey, str] = {}
        """The same for batches whose rows are held alike."""

        own_suspects = [suspect for key, rows in self.own.items() for suspect in find(key, rows)]
        own_shapes = {key: (rows.count, repr([*rows.parts])) for key, rows in self.own.items()}
        found: list[Suspect] = []
        for suspects, shapes in search.gather((own_suspects, own_shapes)):
            found += suspects
            for key, (count, layout) in shapes.items():
                self.counts[key] = count
                self.layouts[key] = layout
        self.suspects = [suspect for suspect in _joined(found) if not self._fails_by_itself(suspect)]

    @property
    def suspected(self) -> dict[Row, int]:
        """The rows of all suspects, as `Suspect.rows` has them."""
        rows: dict[Row, int] = {}
        for suspect in self.suspects:
            for row, shared_by in suspect.rows.items():
                rows[row] = min(shared_by, rows.get(row, shared_by))
        return rows

    def to_blame_for(self, bad: frozenset[Row]) -> list[Suspect]:
        """The fewest suspects that account for these rows.

        A trace blames a NaN that the step masks along with a fatal one.
        """

        def innocence(suspect: Suspect) -> tuple[int, bool]:
            """Its gaps in these rows are common ones, or it is an op, which may only have been given an infinity."""
            return max(suspect.rows.get(row, 0) for row in bad), suspect.is_an_op

        needed = self.suspects
        for suspect in sorted(self.suspects, key=innocence, reverse=True):
            rest = [other for other in needed if other is not suspect]
            if all(any(row in other.rows for other in rest) for row in bad):
                needed = rest
        return needed

    def plan_for(self, bad: frozenset[Row]) -> Plan:
        """The plan that drops these rows, and names what is to blame for them."""
        blamed = [suspect.source for suspect in self.to_blame_for(bad)]
        return (
            Plan.about(marks.ROW, bad)
            | marks.anchored_at(self.anchor)
            | Plan.of(marks.BLAMED_OP, (source for source in blamed if isinstance(source, Site)))
            | Plan.about(marks.BLAMED_INPUT, (source for source in blamed if isinstance(source, BatchInput)))
        )

    def is_most(self, rows: int) -> bool:
        """Whether so many rows are over half of the step's."""
        return 2 * rows > sum(self.counts.values())

    def _fails_by_itself(self, suspect: Suspect) -> bool:
        """An op that fails on most rows is at fault itself, and not the rows."""
        return suspect.is_an_op and self.is_most(len(suspect.rows))


def suspects_from_trace(search: SearchState, is_allowed: Callable[[Culprit], bool], widely: bool = False) -> StepRows:
    """Suspect the culprits that the latest traced replay has named, or `widely` every non-finite value that it met.

    A NaN hides an infinity in another row from the trace, since the loss is NaN either way.
    """
    size = len(search.batches)
    start = search.context.ranks.rank * size
    own_reports = search.reports[start : start + size]

    def find(key: BatchKey, rows: Rows) -> Iterator[Suspect]:
        _, microbatch = key
        report = own_reports[microbatch]
        tensors = dict(named_tensors(rows.batch))
        for culprit in filter(is_allowed, _culprits_in(report, rows.batch, widely)):
            if culprit.phase != "input":
                yield _op_suspect(culprit, report, key, rows.count)
            elif culprit.input in tensors and length_of(tensors[culprit.input]) == rows.count:
                for kind, check in marks.CHECKS.items():
                    yield input_suspect(culprit.input, kind, check(tensors[culprit.input]), key)
        if widely:
            for site, born in report.notes.get(Births, {}).items():
                yield _suspect_at(site, in_rows(born, rows.count), key)

    anchors = (_anchor(batch, report.unmended) for batch, report in zip(search.batches, own_reports, strict=True))
    return StepRows(search, anchors, find)


def input_suspect(path: str, kind: Use, mask: Tensor, batch: BatchKey) -> Suspect:
    """The suspect for the bad values of one input, which `mask` holds.

    One that every row has, such as an infinity in a mask, singles out none.
    """
    shares = mask.sum(0)
    mask = mask & (shares < len(mask))
    rows: dict[Row, int] = {}
    if bad := rows_of(mask):
        rarest = shares.where(mask[bad], len(mask)).reshape(len(bad), -1).amin(1)
        rows = {Row(*batch, number): shared_by for number, shared_by in zip(bad, rarest.tolist(), strict=True)}
    return Suspect(Culprit("input", path).place, kind, BatchInput(path), rows)


def spoils_a_whole_batch(search: SearchState) -> bool:
    """Whether a blamed input has a NaN in every row of some batch. A collective."""
    blamed = {culprit.input for report in search.reports for culprit in report.unmended}
    tensors = (tensor for batch in search.batches for path, tensor in named_tensors(batch) if path in blamed)
    is_spoiled_here = any(length_of(tensor) and len(rows_of(tensor.isnan())) == len(tensor) for tensor in tensors)
    return any(search.gather(is_spoiled_here))


def _op_suspect(culprit: Culprit, report: PassReport, batch: BatchKey, count: int) -> Suspect:
    """The suspect for a blamed op: with all its rows where `Births` has seen them, and else with the culprit's few."""
    site = culprit.site
    if not culprit.shape:
        return _suspect_at(site, set(), batch)
    born = report.notes.get(Births, {}).get(site) if culprit.phase == "forward" else None
    born = born or {culprit.shape[0]: set(culprit.samples)}
    return _suspect_at(site, in_rows(born, count), batch)


def _suspect_at(site: Site, numbers: set[int], batch: BatchKey) -> Suspect:
    rows = {Row(*batch, number): len(numbers) for number in numbers}
    return Suspect(culprit_at(site).place, marks.BLAMED_OP, site, rows)


def _culprits_in(report: PassReport, batch: Any, widely: bool) -> list[Culprit]:
    """The pass's culprits. One that raised has not come to all of its inputs, so then each non-finite one counts."""
    tensors = named_tensors(batch) if widely or report.raised_for_a_nan else ()
    return [*report.unmended, *(Culprit("input", path) for path, tensor in tensors if not all_finite(tensor))]


def _first(paths: Iterable[str | None]) -> str | None:
    return next((path for path in paths if path is not None), None)  # a batch that is one tensor has the empty path


def _anchor(batch: Any, culprits: list[Culprit]) -> str | None:
    """The input to count rows by: a blamed one, or else the largest that an op's result could have its rows from."""
    tensors = {path: tensor for path, tensor in named_tensors(batch) if length_of(tensor)}
    blamed = [culprit.input for culprit in culprits if culprit.input in tensors]
    lengths = [culprit.shape[0] for culprit in culprits if culprit.shape]
    fitting = [path for path, tensor in tensors.items() if any(length % len(tensor) == 0 for length in lengths)]
    largest = max(fitting, key=lambda path: (len(tensors[path]) in lengths, tensors[path].numel()), default=None)
    return _first([*blamed, largest])


def _joined(suspects: Iterable[Suspect]) -> list[Suspect]:
    """One suspect for each source and kind, with the rows that it has in all batches."""
    groups = defaultdict[tuple[Site | BatchInput, Use], list[Suspect]](list)
    for suspect in suspects:
        if suspect.rows:
            groups[suspect.source, suspect.kind].append(suspect)
    return [
        replace(group[0], rows={row: shared_by for suspect in group for row, shared_by in suspect.rows.items()})
        for group in groups.values()
    ]
