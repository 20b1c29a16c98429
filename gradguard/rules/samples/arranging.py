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
from gradguard.records.incident import Site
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


class Noise(Enum):
    AS_DRAWN = auto()
    FOLLOWS_ROWS = auto()
    STILL = auto()


@dataclass(frozen=True)
class Arrangement:
    orders: Orders
    shuffles: Orders = field(default_factory=dict)
    """For each batch that is shuffled, the places in its order that its rows come from."""
    apart: frozenset[Path] = frozenset()
    apart_orders: Orders = field(default_factory=dict)
    """Parts that take other rows than the rest do, and those rows."""
    altered: frozenset[Path] = frozenset()
    """Values without rows that are replaced by others."""
    noise: Noise = Noise.AS_DRAWN
    watches_pairing: bool = False
    clears_gradients: bool = False
    """Whether backward goes on with zero for each non-finite gradient, so that the rest can be compared."""


@dataclass
class Seen:
    """What a trial's pass leaves in its findings' notes, under this class."""

    raised: bool = False
    drew_noise: bool = False
    held_noise: bool = False
    missed_noise: bool = False
    groups: list[frozenset[Path]] = field(default_factory=list)
    read: set[Path] = field(default_factory=set)


class Staging:
    """Hands the batch that is about to run from `Rule.edit` to the hooks of its pass."""

    def __init__(self, anchor: str | None, arrangement: Arrangement) -> None:
        self.arrangement = arrangement
        self.parts: dict[Path, Any] = {}
        self.places: tuple[int, ...] = ()
        self._anchor = anchor

    @property
    def plan(self) -> Plan:
        return Plan.of(marks.TRIAL, [_Trial("trial", "", 0, staging=self)])

    def edit(self, batch: Any, key: BatchKey) -> BatchEdit | None:
        arrangement = self.arrangement
        self.parts = {}
        self.places = ()
        if key not in arrangement.orders or (rows := rows_by(self._anchor, batch)) is None:
            return None
        self.places = arrangement.shuffles.get(key) or tuple(range(len(arrangement.orders[key])))
        order = [arrangement.orders[key][place] for place in self.places]

        def arranged(path: Path, part: Any) -> Any:
            self.parts[path] = rows_from(part, arrangement.apart_orders[key] if path in arrangement.apart else order)
            return self.parts[path]

        def altered(path: Path, other: Any) -> Any:
            return _unlike(other) if path in arrangement.altered else other

        return BatchEdit(rows.rebuilt(arranged, altered), self._note)

    def _note(self, findings: PassReport) -> None:
        findings.entries.add((marks.ROWS, marks.of_input(self._anchor or "")))
        findings.fidelity = "partial"


@dataclass(frozen=True)
class _Trial(Site):
    staging: Staging | None = None


def staging_in(plan: Plan) -> Staging | None:
    return next((site.staging for site in plan[marks.TRIAL] if isinstance(site, _Trial)), None)


class Watching(OnFewerRows):
    def __init__(self, run: Pass, staging: Staging) -> None:
        super().__init__(run)
        self._staging = staging
        self._arrangement = staging.arrangement
        self._hooks = ExitStack()

    @contextmanager
    def around(self) -> Iterator[None]:
        seen = self.run.report.notes[Seen] = Seen()
        try:
            with super().around(), self._hooks, self._noise_kept(seen), self._pairing_watched(seen):
                yield
        except Exception:
            seen.raised = True
            raise

    def before_backward(self, backward: Backward) -> None:
        for node in backward.graph.nodes if self._arrangement.clears_gradients else ():
            self._hooks.callback(node.register_hook(_cleared).remove)

    @contextmanager
    def _noise_kept(self, seen: Seen) -> Iterator[None]:
        if self._arrangement.noise is Noise.AS_DRAWN:
            yield
            return
        draws = RowDraws(self._staging.places if self._arrangement.noise is Noise.FOLLOWS_ROWS else None)
        self.run.interceptor.around_recomputation.append(draws)
        others = RandomStreams((), ())
        with draws:
            yield
        seen.drew_noise = draws.drew_any
        seen.held_noise = draws.held_any
        seen.missed_noise = draws.missed_any or bool(others.libraries_drawn_from())

    @contextmanager
    def _pairing_watched(self, seen: Seen) -> Iterator[None]:
        count = len(self._staging.places)
        if not self._arrangement.watches_pairing or count < 2:  # a single row broadcasts to anything
            yield
            return
        with Pairing(self._staging.parts, count) as pairing:
            yield
        seen.groups = pairing.groups.all
        seen.read = pairing.read


def _unlike(value: Any) -> Any:
    """One in the place of each zero, and zero elsewhere, which crosses any threshold and is a valid index."""
    if isinstance(value, Tensor):
        return (value == 0).to(value.dtype) if is_dense(value) else torch.zeros_like(value)
    if isinstance(value, np.ndarray):
        return np.asarray(value == 0, dtype=value.dtype)
    return type(value)(value == 0)


def _cleared(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(each.nan_to_num(0, 0, 0) if each is not None and is_dense_float(each) else each for each in gradients)
