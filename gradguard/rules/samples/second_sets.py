"""Show that each part which has the rows' length has their entries, and is no second set such as prototypes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from torch import Tensor

from gradguard.repair.rule import Trial
from gradguard.rules.samples.arranging import Arrangement
from gradguard.rules.samples.pairing import Groups
from gradguard.rules.samples.shuffles import shuffles_for
from gradguard.rules.samples.trials import CLEARLY, Trials, notes_in
from gradguard.rules.samples.verdict import DropRefused, RowVerdict
from gradguard.state.rows import Path, Rows
from gradguard.tensors import is_dense

Group = frozenset[Path]

_MOST_GROUPS = 5  # each way to split them in two costs a replay


class SecondSets:
    """Tests each way to split the batch's parts in two, for sides that the step does not pair row by row.

    Use it on all ranks together.
    """

    def __init__(self, trials: Trials, still: Arrangement, reference: Callable[[], Trial]) -> None:
        """`still` is the batch without its bad rows and without noise, and `reference` gives the trial of that."""
        self._trials = trials
        self._still = still
        self._reference = reference
        counts = trials.step_rows.counts
        self._own = [rows for key, rows in trials.step_rows.own.items() if len(still.orders[key]) < counts[key]]

    def rule_out(self, watched: Trial) -> None:
        """Refuse unless, in each split, the sides are paired or one of them could as well keep the dropped rows.

        `watched` has seen most pairings. Each split of the parts that it leaves possible takes a trial.
        """
        groups = self._groups_after(watched)
        if len(groups) == 1:
            return
        read = {path for note in notes_in(watched) for path in note.read}
        unread = [group for group in groups if read.isdisjoint(group)]
        if read and unread and self._may_stay_whole(_union(unread)):
            groups = [group for group in groups if group not in unread]
        elif len(groups) > _MOST_GROUPS:
            groups = self._without_idle(groups, unread)
        if len(groups) > _MOST_GROUPS:
            raise DropRefused(RowVerdict.TWO_SETS)
        for side, other in _splits(groups):
            if not (self._is_paired(side) or self._may_stay_whole(side) or self._may_stay_whole(other)):
                raise DropRefused(RowVerdict.TWO_SETS)

    def _groups_after(self, watched: Trial) -> list[Group]:
        """The parts of all ranks' batches, in the groups that are known without a further trial."""
        gather = self._trials.search.gather
        own_paths = [path for rows in self._own for path in rows.parts]
        groups = Groups(path for paths in gather(own_paths) for path in paths)
        for note in notes_in(watched):
            for group in note.groups:
                groups.join(group)
        if len(groups.all) > 1:
            for stacks in gather([*map(self._stacked_parts, self._own)]):
                for stacked in stacks:
                    groups.join(stacked)
        return groups.all

    def _stacked_parts(self, rows: Rows) -> list[Path]:
        """The parts that a loader has stacked from the same samples. They are paired, whatever the step does."""
        tensors = {path: part for path, part in rows.parts.items() if isinstance(part, Tensor)}
        batch_indices = self._trials.search.context.batch_indices
        return [*tensors] if batch_indices.stacked_together([*tensors.values()]) else []

    def _without_idle(self, groups: list[Group], candidates: list[Group]) -> list[Group]:
        """The groups without those candidates that can stay whole together. Each candidate takes a trial."""
        idle: list[Group] = []
        for group in candidates:
            if self._may_stay_whole(_union([*idle, group])):
                idle.append(group)
        return [group for group in groups if group not in idle]

    def _is_paired(self, side: Group) -> bool:
        """Whether shuffling these parts alone changes the step."""
        orders = self._still.orders
        for shuffles in shuffles_for(orders):
            moved = {key: tuple(order[place] for place in shuffles[key]) for key, order in orders.items()}
            trial = self._trials.arranged(replace(self._still, apart=side, apart_orders=moved))
            if self._trials.distance(self._reference(), trial) > CLEARLY:
                return True
        return False

    def _may_stay_whole(self, side: Group) -> bool:
        """Whether the step is the same if these parts keep the dropped rows, after the others."""
        counts = self._trials.step_rows.counts
        orders = self._still.orders
        whole = {key: (*order, *sorted(set(range(counts[key])) - set(order))) for key, order in orders.items()}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of sizes that differ, which is this trial's doing
                trial = self._trials.arranged(replace(self._still, apart=side, apart_orders=whole))
        except DropRefused:  # some rank has raised, and left the others at a collective
            if self._trials.search.context.is_sharded:
                raise DropRefused(RowVerdict.TWO_SETS) from None
            trial = None
        if trial is not None and not any(note.raised for note in notes_in(trial)):
            return self._trials.distance(self._reference(), trial) <= 1
        # The step needs one entry a row, then. If all are alike, it cannot matter which ones go.
        parts = (part for rows in self._own for path, part in rows.parts.items() if path in side)
        are_alike_here = all(map(_has_equal_rows, parts))
        return all(self._trials.search.gather(are_alike_here))


def _has_equal_rows(part: Any) -> bool:
    """Whether all its finite rows are the same. The others are what rows are dropped for."""
    if not is_dense(part):
        return False
    sound = part[part.isfinite().reshape(len(part), -1).all(1)] if part.numel() else part
    compared = sound if len(sound) else part
    return bool((compared == compared[:1]).all())


def _union(groups: list[Group] | tuple[Group, ...]) -> Group:
    return frozenset[Path]().union(*groups)


def _splits(groups: list[Group]) -> Iterator[tuple[Group, Group]]:
    """Each way to split them in two."""
    everything = _union(groups)
    for size in range(1, len(groups)):
        for chosen in combinations(groups[1:], size):
            yield _union(chosen), everything - _union(chosen)
