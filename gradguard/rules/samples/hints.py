"""Remember where bad values were, so that a later step finds its suspects with no trace. A hint proves nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from gradguard.diagnosis.evidence import rows_of
from gradguard.ops import all_finite
from gradguard.records.incident import EXCEPTION, LOSS, Culprit
from gradguard.repair.plan import Plan, Use
from gradguard.repair.rule import SearchState
from gradguard.rules.samples import marks
from gradguard.rules.samples.dropping import fatal_among, peculiar_to
from gradguard.rules.samples.marks import Row
from gradguard.rules.samples.masks import Products
from gradguard.rules.samples.suspects import Lineup, Suspect, input_suspect
from gradguard.state.batches import named_tensors
from gradguard.state.rows import Rows, length_of
from gradguard.tensors import is_dense_float

_WIDEST_TABLE = 256


def hints_from(search: SearchState, lineup: Lineup, bad: frozenset[Row]) -> Plan:
    """For this rank's bad rows. A table is remembered by column, since the step may handle the gaps in another."""
    hints = Plan.of(marks.MASKS, (site for each in search.reports for site in each.notes.get(Products.SITES, ())))
    inputs = [each for each in lineup.to_blame_for(bad) if not each.is_an_op]
    for key, rows in lineup.own.items():
        tensors = dict(named_tensors(rows.batch))
        for suspect in inputs:
            if dropped := [row[2] for row in suspect.rows if row in bad and row[:2] == key]:
                path = suspect.site.op
                mask = fatal_among(marks.CHECKS[suspect.kind](tensors[path]), dropped)
                columns = rows_of(mask.T) if _is_a_table(mask) else [None]
                hints |= Plan.of(suspect.kind, (marks.of_input(path, column) for column in columns))
    return hints


def hinted_lineup(search: SearchState, hints: Plan) -> Lineup:
    """Of the bad values that are where earlier ones were, in inputs whose rows the policy lets go."""
    permissions = search.context.permissions
    known = {site.op for kind in marks.CHECKS for site in hints[kind]}
    paths = {path for path in known if "partial" in permissions.of(Culprit("input", path))}

    def bad_inputs(batch: object) -> list[tuple[str, Tensor]]:
        tensors = (item for item in named_tensors(batch) if item[0] in paths)
        return [(path, each) for path, each in tensors if length_of(each) and not all_finite(each)]

    def find(index: int, rows: Rows) -> Iterator[Suspect]:
        for path, tensor in bad_inputs(rows.batch):
            for kind in hints.uses.intersection(marks.CHECKS) if len(tensor) == rows.count else ():
                yield input_suspect(
                    path, kind, _foreseen(path, tensor, kind, hints), (search.context.ranks.rank, index)
                )

    return Lineup(search, (path for batch in search.batches for path, _ in bad_inputs(batch)), find)


def can_spare_the_trace(search: SearchState, lineup: Lineup, hints: Plan) -> bool:
    """A collective. Replays the step as written where that has something to show, which it has not for most.

    That is whether a mask was meant to remove the NaN, and whether the finite losses of other batches come back.
    """
    if not hints[marks.MASKS] and len(lineup.counts) == 1:
        return True
    if EXCEPTION in search.symptoms:  # only a traced replay may raise
        return False
    as_written = search.try_out(Plan.of(marks.MASKS, hints[marks.MASKS]))
    is_masked = any(Products.LET_A_NAN_THROUGH in each.notes for each in as_written.reports)
    return LOSS in as_written.symptoms and not is_masked


def explain_all_of(search: SearchState, lineup: Lineup, bad: frozenset[Row], hints: Plan) -> bool:
    """A collective. False if a bad row has some other non-finite value, which only a trace can blame or clear."""

    def has_news(path: str, tensor: Tensor, dropped: list[int]) -> bool:
        foreseen = reduce(or_, (_foreseen(path, tensor, kind, hints) for kind in marks.CHECKS))
        return bool(peculiar_to(dropped, ~tensor.isfinite() & ~foreseen).any())

    is_explained = True
    for key, rows in lineup.own.items():
        if dropped := [row[2] for row in bad if row[:2] == key]:
            tensors = (item for item in named_tensors(rows.batch) if is_dense_float(item[1]))
            faulty = [(path, each) for path, each in tensors if length_of(each) == rows.count and not all_finite(each)]
            is_explained &= not any(has_news(*each, dropped) for each in faulty)
    return all(search.gather(is_explained))


def _foreseen(path: str, tensor: Tensor, kind: Use, hints: Plan) -> Tensor:
    """The mask of the input's bad values of this kind that a hint points to."""
    columns = {marks.column_in(site) for site in hints[kind] if site.op == path}
    if not columns or not (None in columns or _is_a_table(tensor)):
        return torch.zeros_like(tensor, dtype=torch.bool)
    mask = marks.CHECKS[kind](tensor)
    if None not in columns:
        mask[:, [column for column in range(mask.shape[1]) if column not in columns]] = False
    return mask


def _is_a_table(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[1] <= _WIDEST_TABLE
