"""Make the batch that a plan asks for, and say what was left out of it."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import eq
from typing import Any

from torch import Tensor

from gradguard.diagnosis.bad_data import indices_at
from gradguard.diagnosis.evidence import MAX_SAMPLES, column_of, rows_of
from gradguard.incident import Culprit, Site, worst_of
from gradguard.ops import all_finite
from gradguard.repair.findings import Findings
from gradguard.repair.plan import Plan, Use
from gradguard.repair.rule import Edit
from gradguard.repair.samples import marks
from gradguard.repair.samples.births import Births, in_rows
from gradguard.repair.scene import Scene
from gradguard.state.batches import Variables, named_tensors
from gradguard.state.rows import Rows, length_of

CHECKS = {marks.NAN_ROWS: Tensor.isnan, marks.INFINITE_ROWS: Tensor.isinf}


def edit_for(batch: Any, plan: Plan, scene: Scene, microbatch: int) -> Edit | None:
    """A batch that needs none costs one scan of the inputs that have been blamed."""
    tensors = dict(named_tensors(batch))
    checks = [(use, site) for use in CHECKS for site in plan[use] if site.op in tensors]
    named = [row for row in marks.rows_in(plan) if row[:2] == (scene.rank, microbatch)]
    is_stirred = plan[marks.SHUFFLE] or plan[marks.LEVEL]
    if not (named or is_stirred) and all_finite([tensors[site.op] for _, site in checks]):
        return None
    if (known := _known_rows(batch, tensors, plan)) is None:
        return None
    evidence, rows = known
    masks = {(use, site): CHECKS[use](tensors[site.op]) for use, site in checks if site.file == rows.layout}
    found = {key: (mask, bad) for key, mask in masks.items() if len(mask) == rows.count and (bad := rows_of(mask))}
    dropped = {row for _, _, row in named}.union(*(bad for _, bad in found.values()))
    kept = [row for row in range(rows.count) if row not in dropped]
    if not kept or not (dropped or is_stirred):
        return None
    if marks.of_rank(scene.rank) in plan[marks.FILL]:
        order = [kept[row % len(kept)] if row in dropped else row for row in range(rows.count)]
        return Edit(_stirred(rows, order, plan), lambda findings: None)
    used = Plan.of(marks.ROWS, [evidence]) | Plan(frozenset(found)) | marks.dropping(named)
    used |= Plan.of(marks.BLAMED, plan[marks.BLAMED] if named else ())
    return Edit(rows.taken(kept), _Drop(rows, tensors, found, sorted(dropped), kept, used, scene, microbatch).note)


def _known_rows(batch: Any, tensors: dict[str, Tensor], plan: Plan) -> tuple[Site, Rows] | None:
    for site in sorted(plan[marks.ROWS], key=str):
        count = length_of(tensors[site.op]) if site.op in tensors else None
        if count and (rows := Rows(batch, count)).layout == site.file:
            return site, rows
    return None


def _stirred(rows: Rows, order: list[int], plan: Plan) -> Any:
    moved = _shuffled(order) if plan[marks.SHUFFLE] else order[:1] * len(order) if plan[marks.LEVEL] else order
    batch = rows.taken(moved)
    if not (names := {site.op for site in plan[marks.ONLY]}) or not isinstance(batch, Variables):
        return batch
    return Variables({name: batch[name] if name in names else value for name, value in rows.taken(order).items()})


def _shuffled(order: list[int]) -> list[int]:
    """Each place gets another row. Never reversed or rotated, which leaves each row its neighbours."""
    count = len(order)
    if count <= 3:
        return [*order[:-2], *order[:-3:-1]]
    draws, places = random.Random(count), list(range(count))
    while any(map(eq, places, range(count))) or {(b - a) % count for a, b in pairwise(places)} in ({1}, {count - 1}):
        draws.shuffle(places)
    return [order[place] for place in places]


@dataclass(frozen=True)
class _Drop:
    rows: Rows
    tensors: dict[str, Tensor]
    found: dict[tuple[Use, Site], tuple[Tensor, list[int]]]
    """For each check that failed, the bad elements and their rows."""
    dropped: list[int]
    kept: list[int]
    used: Plan
    scene: Scene
    microbatch: int

    def note(self, findings: Findings) -> None:
        findings.entries |= self.used.entries
        findings.fidelity = worst_of([findings.fidelity, "partial"])
        findings.left_out = tuple((self.scene.rank, self.microbatch, row) for row in self.dropped)
        findings.batch_size = self.rows.count
        inputs = [self._culprit(site.op, *each) for (_, site), each in sorted(self.found.items(), key=_by_path)]
        findings.mended = [*inputs, *map(self._renumbered, findings.mended)]
        findings.unmended = [*map(self._renumbered, findings.unmended)]
        findings.gave_up_on = [*map(self._renumbered, findings.gave_up_on)]
        if births := findings.notes.get(Births):
            renumbered = ((site, in_rows(each, len(self.kept))) for site, each in births.items())
            findings.notes[Births] = {
                site: {self.rows.count: {self.kept[row] for row in rows}} for site, rows in renumbered
            }

    def _culprit(self, path: str, mask: Tensor, rows: list[int]) -> Culprit:
        indices = self.scene.deliveries.indices_of(self.rows.batch, self.rows.count, self.tensors[path])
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


def _by_path(item: tuple[tuple[Use, Site], object]) -> tuple[str, str]:
    (use, site), _ = item
    return site.op, use.name
