"""Run a trial on the batch's rows in another arrangement, and watch it.

No gradient that comes of this is ever taken: a repair's plan has no such entry.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard._torch import RowDraws
from gradguard.repair.backward import Backward
from gradguard.repair.context import Pass
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.repair.rule import BatchEdit
from gradguard.rules.samples import marks
from gradguard.rules.samples.dropping import rows_by
from gradguard.rules.samples.fewer_rows import OnFewerRows
from gradguard.rules.samples.marks import BatchKey
from gradguard.rules.samples.pairing import Pairing
from gradguard.state.random_streams import RandomStreams
from gradguard.state.rows import Path, rows_from
from gradguard.tensors import is_dense, is_dense_float

Orders = Mapping[BatchKey, tuple[int, ...]]
"""For each batch, the rows to run it on."""


class NoiseMode(Enum):
    """What a trial does with random draws such as dropout, which would make any two arrangements differ."""

    AS_DRAWN = auto()
    FOLLOWS_ROWS = auto()
    """Each row gets the noise that it would get in its usual place."""
    STILL = auto()
    """All elements of a draw get one value."""


@dataclass(frozen=True)
class Arrangement:
    """How a trial's batches differ from those that arrived, and what its passes watch for."""

    orders: Orders
    shuffles: Orders = field(default_factory=dict)
    """For each batch that is shuffled, the places in its order that its rows come from."""
    apart: frozenset[Path] = frozenset()
    """The parts that take other rows than the rest do."""
    apart_orders: Orders = field(default_factory=dict)
    """The rows that those take."""
    altered: frozenset[Path] = frozenset()
    """Values without rows that are replaced by others."""
    noise: NoiseMode = NoiseMode.AS_DRAWN
    watches_pairing: bool = False
    clears_gradients: bool = False
    """Whether backward goes on with zero for each non-finite gradient, so that the rest can be compared."""


@dataclass
class TrialNotes:
    """What a trial's pass leaves in its report's notes, under this class."""

    raised: bool = False
    drew_noise: bool = False
    held_noise: bool = False
    """Whether some noise was held still, so that the pass is not the one that the step would make."""
    missed_noise: bool = False
    """Whether some draw was left as it was."""
    groups: list[frozenset[Path]] = field(default_factory=list)
    """The parts whose rows the pass has lined up with each other."""
    read: set[Path] = field(default_factory=set)
    """The parts that some op has taken."""


@dataclass
class ArrangedBatch:
    """What a pass's hooks need to know of the batch that it runs on."""

    parts: dict[Path, Any] = field(default_factory=dict)
    places: tuple[int, ...] = ()
    """For each row, its place before the shuffle."""


@dataclass(frozen=True, eq=False)
class Staging:
    """The subject of a trial's plan, which makes its batches. Each rank has its own, so it compares by identity."""

    anchor: str | None
    arrangement: Arrangement
    latest: ArrangedBatch = field(default_factory=ArrangedBatch)
    """Hands the batch that is about to run from `edit` to the hooks of its pass."""

    @property
    def plan(self) -> Plan:
        return Plan.about(marks.TRIAL, [self])

    def edit(self, batch: Any, key: BatchKey) -> BatchEdit | None:
        """The batch in the trial's arrangement. None if it is to run as it is."""
        arrangement = self.arrangement
        latest = self.latest
        latest.parts = {}
        latest.places = ()
        if key not in arrangement.orders or (rows := rows_by(self.anchor, batch)) is None:
            return None
        unshuffled = arrangement.orders[key]
        latest.places = arrangement.shuffles.get(key) or tuple(range(len(unshuffled)))
        order = [unshuffled[place] for place in latest.places]

        def arranged(path: Path, part: Any) -> Any:
            own_order = arrangement.apart_orders[key] if path in arrangement.apart else order
            latest.parts[path] = rows_from(part, own_order)
            return latest.parts[path]

        def altered(path: Path, other: Any) -> Any:
            return _unlike(other) if path in arrangement.altered else other

        return BatchEdit(rows.rebuilt(arranged, altered), self._note)

    def _note(self, report: PassReport) -> None:
        report.entries |= marks.anchored_at(self.anchor).entries
        report.fidelity = "partial"


def staging_in(plan: Plan) -> Staging | None:
    """None unless the plan is a trial's."""
    if marks.TRIAL not in plan.uses:
        return None
    return next(iter(plan.subjects(marks.TRIAL, Staging)), None)


class TrialWatch(OnFewerRows):
    """The hooks of a trial's pass, which control its noise and write its `TrialNotes`."""

    def __init__(self, run: Pass, staging: Staging) -> None:
        super().__init__(run)
        self._batch = staging.latest
        self._arrangement = staging.arrangement
        self._hooks = ExitStack()

    @contextmanager
    def around(self) -> Iterator[None]:
        notes = self.run.report.notes[TrialNotes] = TrialNotes()
        try:
            with super().around(), self._hooks, self._noise_controlled(notes), self._pairing_watched(notes):
                yield
        except Exception:
            notes.raised = True
            raise

    def before_backward(self, backward: Backward) -> None:
        if self._arrangement.clears_gradients:
            for node in backward.graph.nodes:
                self._hooks.callback(node.register_hook(_cleared).remove)

    @contextmanager
    def _noise_controlled(self, notes: TrialNotes) -> Iterator[None]:
        if self._arrangement.noise is NoiseMode.AS_DRAWN:
            yield
            return
        draws = RowDraws(self._batch.places if self._arrangement.noise is NoiseMode.FOLLOWS_ROWS else None)
        self.run.interceptor.around_recomputation.append(draws)
        other_streams = RandomStreams((), ())  # `RowDraws` sees only torch's draws
        with draws:
            yield
        notes.drew_noise = draws.drew_any
        notes.held_noise = draws.held_any
        notes.missed_noise = draws.missed_any or bool(other_streams.libraries_drawn_from())

    @contextmanager
    def _pairing_watched(self, notes: TrialNotes) -> Iterator[None]:
        count = len(self._batch.places)
        if not self._arrangement.watches_pairing or count < 2:  # a single row broadcasts to anything
            yield
            return
        with Pairing(self._batch.parts, count) as pairing:
            yield
        notes.groups = pairing.groups.all
        notes.read = pairing.read


def _unlike(value: Any) -> Any:
    """One in the place of each zero, and zero elsewhere, which crosses any threshold and is a valid index."""
    if isinstance(value, Tensor):
        return (value == 0).to(value.dtype) if is_dense(value) else torch.zeros_like(value)
    if isinstance(value, np.ndarray):
        return np.asarray(value == 0, dtype=value.dtype)
    return type(value)(value == 0)


def _cleared(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    """A node's hook, which puts zero in the place of each non-finite element."""
    return tuple(
        gradient.nan_to_num(0, 0, 0) if gradient is not None and is_dense_float(gradient) else gradient
        for gradient in gradients
    )
