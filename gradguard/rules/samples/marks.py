"""What the rule puts in a plan: its uses, and the rows and inputs that they are about."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradguard.records.incident import Site
from gradguard.repair.plan import Plan, Use

NAME = "samples"

BatchKey = tuple[int, int]
"""A rank, and a batch's position in its accumulation window."""


class Row(NamedTuple):
    """One row of one of the step's batches."""

    rank: int
    microbatch: int
    number: int

    @property
    def batch(self) -> BatchKey:
        return self.rank, self.microbatch


@dataclass(frozen=True)
class BatchInput:
    """One tensor of each batch, by the path that `named_tensors` gives it."""

    path: str


@dataclass(frozen=True)
class BadPlace:
    """Where in a batch an earlier step had bad values."""

    path: str
    column: int | None
    """None stands for the whole input."""


def _use(name: str, lasts: bool = False) -> Use:
    return Use(
        name, intercepts=False, is_swap=False, changes_values=True, changes_batch=True, needs_replay=True, lasts=lasts
    )


# For one step's replays.
ROWS = _use("rows are samples")
"""About the anchor: the `BatchInput` whose length is the number of rows."""
ROW = _use("drop this row")
"""About a `Row`."""
BLAMED_OP = _use("made a row non-finite")
"""At the site of an op for whose sake a row is dropped."""
BLAMED_INPUT = _use("holds a bad row")
"""About a `BatchInput` for whose sake a row is dropped."""
TRIAL = _use("arrange the rows for a trial")
"""About a `Staging`."""

# For later steps. They drop nothing, and only say where to look first.
NAN_ROWS = _use("drop rows with a NaN", lasts=True)
"""At a `BadPlace`, which `remembering` puts in a plan and `remembered_in` reads."""
INFINITE_ROWS = _use("drop rows with an infinity", lasts=True)
"""The same, for infinities."""
MASKS = Use("may mask a bad row", is_swap=False, needs_replay=True)
"""At the site of a product that has had such a bad value and a 0/1 mask for its factors."""

USES = (ROWS, ROW, BLAMED_OP, BLAMED_INPUT, NAN_ROWS, INFINITE_ROWS, MASKS, TRIAL)
CHECKS = {NAN_ROWS: Tensor.isnan, INFINITE_ROWS: Tensor.isinf}
"""The kinds of bad value, each with the test that finds it."""


def anchored_at(path: str | None) -> Plan:
    """The plan that names the input whose length is the number of rows."""
    return Plan.about(ROWS, [BatchInput(path or "")])


def remembering(kind: Use, places: Iterable[BadPlace]) -> Plan:
    """The plan that tells later steps of bad values of this kind in these places.

    Checkpoints store each use that lasts with a site, so a place has to take that form: `op` is its path, and `column`
    counts from 1, with 0 for the whole input. Only this function and `remembered_in` know that.
    """
    sites = []
    for place in places:
        column = 0 if place.column is None else place.column + 1
        sites.append(Site(op=place.path, file="", line=0, column=column))
    return Plan.of(kind, sites)


def remembered_in(plan: Plan, kind: Use) -> list[BadPlace]:
    """The places that `remembering` has put in the plan for this kind of bad value."""
    return [BadPlace(site.op, site.column - 1 if site.column else None) for site in plan[kind]]
