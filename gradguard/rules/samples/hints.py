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
from gradguard.rules.samples.marks import BadPlace, BatchInput, BatchKey, Row
from gradguard.rules.samples.masks import Products
from gradguard.rules.samples.suspects import StepRows, Suspect, input_suspect
from gradguard.state.batches import named_tensors
from gradguard.state.rows import Rows, length_of
from gradguard.tensors import is_dense_float

_WIDEST_TABLE = 256


def hints_from(search: SearchState, step_rows: StepRows, bad: frozenset[Row]) -> Plan:
    """The hints that this rank's bad rows give.

    A table is remembered by column, since the step may handle the gaps in another.
    """
    products = (site for report in search.reports for site in report.notes.get(Products.SITES, ()))
    hints = Plan.of(marks.MASKS, products)
    blamed = step_rows.to_blame_for(bad)
    for key, rows in step_rows.own.items():
        tensors = dict(named_tensors(rows.batch))
        for suspect in blamed:
            dropped = [row.number for row in suspect.rows if row in bad and row.batch == key]
            if dropped and isinstance(suspect.source, BatchInput):
                path = suspect.source.path
                mask = fatal_among(marks.CHECKS[suspect.kind](tensors[path]), dropped)
                columns = rows_of(mask.T) if _is_a_table(mask) else [None]
                hints |= marks.remembering(suspect.kind, (BadPlace(path, column) for column in columns))
    return hints


def suspects_from_hints(search: SearchState, hints: Plan) -> StepRows:
    """Suspect the rows with bad values where earlier ones were, in inputs whose rows the policy lets go."""
    permissions = search.context.permissions
    known = {place.path for kind in marks.CHECKS for place in marks.remembered_in(hints, kind)}
    paths = {path for path in known if "partial" in permissions.of(Culprit("input", path))}

    def bad_inputs(batch: object) -> list[tuple[str, Tensor]]:
        hinted = ((path, tensor) for path, tensor in named_tensors(batch) if path in paths)
        return [(path, tensor) for path, tensor in hinted if length_of(tensor) and not all_finite(tensor)]

    def find(key: BatchKey, rows: Rows) -> Iterator[Suspect]:
        for path, tensor in bad_inputs(rows.batch):
            if len(tensor) == rows.count:
                for kind in hints.uses.intersection(marks.CHECKS):
                    yield input_suspect(path, kind, _foreseen(path, tensor, kind, hints), key)

    anchors = (path for batch in search.batches for path, _ in bad_inputs(batch))
    return StepRows(search, anchors, find)


def can_spare_the_trace(search: SearchState, step_rows: StepRows, hints: Plan) -> bool:
    """Whether the proof may start from the hints, with no traced replay. A collective.

    It replays the step as written where that has something to show, which it has not for most: whether a mask was
    meant to remove the NaN, and whether the finite losses of other batches come back.
    """
    if not hints[marks.MASKS] and len(step_rows.counts) == 1:
        return True
    if EXCEPTION in search.symptoms:  # only a traced replay may raise
        return False
    as_written = search.try_out(Plan.of(marks.MASKS, hints[marks.MASKS]))
    is_masked = any(Products.LET_A_NAN_THROUGH in report.notes for report in as_written.reports)
    return LOSS in as_written.symptoms and not is_masked


def explain_all_of(search: SearchState, step_rows: StepRows, bad: frozenset[Row], hints: Plan) -> bool:
    """Whether the hints foresaw all that is wrong in the bad rows. A collective.

    Only a trace can blame or clear any other non-finite value there.
    """

    def has_unforeseen_values(path: str, tensor: Tensor, dropped: list[int]) -> bool:
        foreseen = reduce(or_, (_foreseen(path, tensor, kind, hints) for kind in marks.CHECKS))
        return bool(peculiar_to(dropped, ~tensor.isfinite() & ~foreseen).any())

    is_explained = True
    for key, rows in step_rows.own.items():
        if dropped := [row.number for row in bad if row.batch == key]:
            faulty = [
                (path, tensor)
                for path, tensor in named_tensors(rows.batch)
                if is_dense_float(tensor) and length_of(tensor) == rows.count and not all_finite(tensor)
            ]
            is_explained &= not any(has_unforeseen_values(path, tensor, dropped) for path, tensor in faulty)
    return all(search.gather(is_explained))


def _foreseen(path: str, tensor: Tensor, kind: Use, hints: Plan) -> Tensor:
    """The mask of the input's bad values of this kind that a hint points to."""
    columns = {place.column for place in marks.remembered_in(hints, kind) if place.path == path}
    is_whole_input = None in columns
    if not columns or not (is_whole_input or _is_a_table(tensor)):
        return torch.zeros_like(tensor, dtype=torch.bool)
    mask = marks.CHECKS[kind](tensor)
    if not is_whole_input:
        mask[:, [column for column in range(mask.shape[1]) if column not in columns]] = False
    return mask


def _is_a_table(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[1] <= _WIDEST_TABLE
