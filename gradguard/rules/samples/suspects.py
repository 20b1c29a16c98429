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
from gradguard.rules.samples.marks import BatchKey, Row
from gradguard.state.batches import named_tensors
from gradguard.state.rows import Rows, length_of


@dataclass(frozen=True)
class Suspect:
    """The NaNs of one input, or its infinities, or what one op has made."""

    place: str
    kind: Use
    site: Site
    rows: dict[Row, int]
    """For each row, how many of its batch share its rarest gap. A common one is likelier to be handled."""

    @property
    def is_an_op(self) -> bool:
        return self.kind == marks.BLAMED_OP


Finder = Callable[[int, Rows], Iterable[Suspect]]
"""Gives the suspects in the batch at this position of this rank's window."""


class Lineup:
    """Make it on all ranks together. All but `own` is the same on each."""

    def __init__(self, search: SearchState, anchors: Iterable[str | None], find: Finder) -> None:
        rank = search.context.ranks.rank
        self.anchor = _first(search.gather(_first(anchors)))
        """The path of an input whose length is the number of rows."""
        by_position = enumerate(rows_by(self.anchor, batch) for batch in search.batches)
        self.own = {(rank, index): rows for index, rows in by_position if rows}
        found = [suspect for (_, index), rows in self.own.items() for suspect in find(index, rows)]
        shapes = {key: (rows.count, repr([*rows.parts])) for key, rows in self.own.items()}
        by_rank = search.gather((found, shapes))
        self.counts: dict[BatchKey, int] = {key: count for _, own in by_rank for key, (count, _) in own.items()}
        self.layouts: dict[BatchKey, str] = {key: layout for _, own in by_rank for key, (_, layout) in own.items()}
        """The same for batches whose rows are held alike."""
        self.suspects = [
            each for each in _joined(s for own, _ in by_rank for s in own) if not self._fails_by_itself(each)
        ]

    @property
    def rows(self) -> dict[Row, int]:
        """Those of all suspects, as `Suspect.rows` has them."""
        rows: dict[Row, int] = {}
        for row, shared_by in (item for each in self.suspects for item in each.rows.items()):
            rows[row] = min(shared_by, rows.get(row, shared_by))
        return rows

    def to_blame_for(self, bad: frozenset[Row]) -> list[Suspect]:
        """The fewest that account for these rows. A trace blames a NaN that the step masks along with a fatal one."""

        def innocence(suspect: Suspect) -> tuple[int, bool]:
            """Its gaps in these rows are common ones, or it is an op, which may only have been given an infinity."""
            return max(suspect.rows.get(row, 0) for row in bad), suspect.is_an_op

        needed = self.suspects
        for suspect in sorted(self.suspects, key=innocence, reverse=True):
            rest = [each for each in needed if each is not suspect]
            if all(any(row in each.rows for each in rest) for row in bad):
                needed = rest
        return needed

    def plan_for(self, bad: frozenset[Row]) -> Plan:
        """What drops these rows."""
        blamed = self.to_blame_for(bad)
        plan = marks.dropping(bad) | Plan.of(marks.ROWS, [marks.of_input(self.anchor or "")])
        plan |= Plan.of(marks.BLAMED_OP, (each.site for each in blamed if each.is_an_op))
        return plan | Plan.of(marks.BLAMED_INPUT, (each.site for each in blamed if not each.is_an_op))

    def is_most(self, rows: int) -> bool:
        return 2 * rows > sum(self.counts.values())

    def _fails_by_itself(self, suspect: Suspect) -> bool:
        """An op that fails on most rows is at fault itself, and not the rows."""
        return suspect.is_an_op and self.is_most(len(suspect.rows))


def traced_lineup(search: SearchState, is_allowed: Callable[[Culprit], bool], widely: bool = False) -> Lineup:
    """Of the culprits that the latest traced replay has named, or `widely` of every non-finite value that it met.

    A NaN hides an infinity in another row from the trace, since the loss is NaN either way.
    """
    rank = search.context.ranks.rank
    size = len(search.batches)
    findings = search.reports[rank * size :][:size]

    def find(index: int, rows: Rows) -> Iterator[Suspect]:
        tensors = dict(named_tensors(rows.batch))
        for culprit in filter(is_allowed, _accused(findings[index], rows.batch, widely)):
            if culprit.phase != "input":
                yield _op_suspect(culprit, findings[index], (rank, index), rows.count)
            elif culprit.input in tensors and length_of(tensors[culprit.input]) == rows.count:
                for kind, check in marks.CHECKS.items():
                    yield input_suspect(culprit.input, kind, check(tensors[culprit.input]), (rank, index))
        for site, born in findings[index].notes.get(Births, {}).items() if widely else ():
            yield _born_at(site, in_rows(born, rows.count), (rank, index))

    anchors = (_anchor(batch, each.unmended) for batch, each in zip(search.batches, findings, strict=True))
    return Lineup(search, anchors, find)


def input_suspect(path: str, kind: Use, mask: Tensor, batch: BatchKey) -> Suspect:
    """`mask` holds the input's bad values. One that every row has, such as an infinity in a mask, singles out none."""
    shares = mask.sum(0)
    mask = mask & (shares < len(mask))
    rows: dict[Row, int] = {}
    if bad := rows_of(mask):
        rarest = shares.where(mask[bad], len(mask)).reshape(len(bad), -1).amin(1)
        rows = {(*batch, row): shared_by for row, shared_by in zip(bad, rarest.tolist(), strict=True)}
    return Suspect(Culprit("input", path).place, kind, marks.of_input(path), rows)


def spoils_a_whole_batch(search: SearchState) -> bool:
    """A collective. Whether a blamed input has a NaN in every row of some batch."""
    blamed = {culprit.input for each in search.reports for culprit in each.unmended}
    tensors = (each for batch in search.batches for path, each in named_tensors(batch) if path in blamed)
    return any(search.gather(any(length_of(each) and len(rows_of(each.isnan())) == len(each) for each in tensors)))


def _op_suspect(culprit: Culprit, findings: PassReport, batch: BatchKey, count: int) -> Suspect:
    site = culprit.site
    born = findings.notes.get(Births, {}).get(site) if culprit.phase == "forward" else None
    rows = in_rows(born or {culprit.shape[0]: set(culprit.samples)}, count) if culprit.shape else set()
    return _born_at(site, rows, batch)


def _born_at(site: Site, rows: set[int], batch: BatchKey) -> Suspect:
    return Suspect(culprit_at(site).place, marks.BLAMED_OP, site, {(*batch, row): len(rows) for row in rows})


def _accused(findings: PassReport, batch: Any, widely: bool) -> list[Culprit]:
    """A pass that raised has not come to all of its inputs, so then each one that is not finite is a suspect."""
    tensors = named_tensors(batch) if widely or findings.raised_for_a_nan else ()
    return [*findings.unmended, *(Culprit("input", path) for path, each in tensors if not all_finite(each))]


def _first(paths: Iterable[str | None]) -> str | None:
    return next((path for path in paths if path is not None), None)  # a batch that is one tensor has the empty path


def _anchor(batch: Any, culprits: list[Culprit]) -> str | None:
    """A blamed input, or else the largest that an op's result could have its rows from."""
    tensors = {path: each for path, each in named_tensors(batch) if length_of(each)}
    lengths = [each.shape[0] for each in culprits if each.shape]
    fitting = [path for path, each in tensors.items() if any(length % len(each) == 0 for length in lengths)]
    largest = max(fitting, key=lambda path: (len(tensors[path]) in lengths, tensors[path].numel()), default=None)
    return _first([*(each.input for each in culprits if each.input in tensors), largest])


def _joined(suspects: Iterable[Suspect]) -> list[Suspect]:
    """One for each site and kind."""
    groups = defaultdict[tuple[Site, Use], list[Suspect]](list)
    for suspect in suspects:
        if suspect.rows:
            groups[suspect.site, suspect.kind].append(suspect)
    return [
        replace(group[0], rows={row: shared_by for each in group for row, shared_by in each.rows.items()})
        for group in groups.values()
    ]
