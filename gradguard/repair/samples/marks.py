"""What the rule puts in a plan. A batch has no call sites, so most of these sites name a part of one."""

from __future__ import annotations

from collections.abc import Iterable

from gradguard.incident import Culprit, Site
from gradguard.repair.plan import Plan, Use

NAME = "samples"

Row = tuple[int, int, int]
"""A rank, a batch's position in the window, and a row of it."""


def _use(name: str, lasts: bool = False) -> Use:
    return Use(
        name, intercepts=False, is_swap=False, changes_values=True, changes_batch=True, needs_replay=True, lasts=lasts
    )


ROWS = _use("rows are samples", lasts=True)
"""At an input whose length is the number of rows, in batches of one layout."""
NAN_ROWS, INFINITE_ROWS = _use("drop rows with a NaN", lasts=True), _use("drop rows with an infinity", lasts=True)
"""At an input that has been blamed."""
ROW = _use("drop this row")
BLAMED = _use("made a row non-finite")
"""At the op for whose sake a `ROW` is dropped."""
FILL = _use("fill the dropped rows")
"""For a trial, at a rank: copies of good rows stand in for the bad, so that the batch keeps its size."""
SHUFFLE, STILL = _use("shuffle the rows"), _use("hold noise still")
LEVEL = _use("make the rows alike")
ONLY = _use("only in this variable")
"""At the variables of a closure to which `SHUFFLE` or `LEVEL` is confined."""

USES = (ROWS, NAN_ROWS, INFINITE_ROWS, ROW, BLAMED, FILL, SHUFFLE, STILL, LEVEL, ONLY)
ANYWHERE = Site("", "", 0)


def of_input(path: str, layout: str) -> Site:
    return Site(path, layout, 0)


def only_in(variables: Iterable[str]) -> Plan:
    return Plan.of(ONLY, (Site(name, "", 0) for name in variables))


def of_rank(rank: int) -> Site:
    return Site("rank", "", rank)


def of_culprit(culprit: Culprit) -> Site:
    span = culprit.end_line, culprit.column, culprit.end_column
    return Site(culprit.op or "", culprit.file or "", culprit.line or 0, *span)


def dropping(rows: Iterable[Row]) -> Plan:
    return Plan.of(ROW, (Site("row", "", *row) for row in rows))


def rows_in(plan: Plan) -> list[Row]:
    return [(site.line, site.end_line, site.column) for site in plan[ROW]]
