"""What the rule puts in a plan. A batch has no call sites, so most of these sites name a part of one."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from gradguard.records.incident import Site
from gradguard.repair.plan import Plan, Use

NAME = "samples"

BatchKey = tuple[int, int]
"""A rank, and a batch's position in the window."""
Row = tuple[int, int, int]
"""The same, and a row of that batch."""


def _use(name: str, lasts: bool = False) -> Use:
    return Use(
        name, intercepts=False, is_swap=False, changes_values=True, changes_batch=True, needs_replay=True, lasts=lasts
    )


ROWS = _use("rows are samples")
"""At an input whose length is the number of rows."""
ROW = _use("drop this row")
BLAMED_OP = _use("made a row non-finite")
BLAMED_INPUT = _use("holds a bad row")
"""At the ops and the inputs for whose sake a `ROW` is dropped."""
NAN_ROWS = _use("drop rows with a NaN", lasts=True)
INFINITE_ROWS = _use("drop rows with an infinity", lasts=True)
"""At an input that has been blamed, or at a column of it. They drop nothing, and say where a later step looks first."""
MASKS = Use("may mask a bad row", is_swap=False, needs_replay=True)
"""At a product that has had such an input's bad value and a 0/1 mask for its factors."""
TRIAL = _use("arrange the rows for a trial")

USES = (ROWS, ROW, BLAMED_OP, BLAMED_INPUT, NAN_ROWS, INFINITE_ROWS, MASKS, TRIAL)
CHECKS = {NAN_ROWS: Tensor.isnan, INFINITE_ROWS: Tensor.isinf}


def of_input(path: str, column: int | None = None) -> Site:
    return Site(path, "", 0, column=0 if column is None else column + 1)


def column_in(site: Site) -> int | None:
    """None if the site stands for the whole input."""
    return site.column - 1 if site.column else None


def dropping(rows: Iterable[Row]) -> Plan:
    return Plan.of(ROW, (Site("row", "", *row) for row in rows))


def rows_in(plan: Plan) -> list[Row]:
    return [(site.line, site.end_line, site.column) for site in plan[ROW]]
