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
from gradguard.rules.samples.trials import CLEARLY, Trials, seen_in
from gradguard.rules.samples.verdict import Refused, Verdict
from gradguard.state.rows import Path, Rows
from gradguard.tensors import is_dense

Group = frozenset[Path]

_MOST_GROUPS = 5  # each way to split them in two costs a replay


class SecondSets:
    """Use it on all ranks together."""

    def __init__(self, trials: Trials, still: Arrangement, reference: Callable[[], Trial]) -> None:
        """`still` is the batch without its bad rows and without noise, and `reference` gives the trial of that."""
        self._trials = trials
        self._still = still
        self._reference = reference
        counts = trials.lineup.counts
        self._own = [rows for key, rows in trials.lineup.own.items() if len(still.orders[key]) < counts[key]]

    def rule_out(self, watched: Trial) -> None:
        """`watched` has seen most pairings. Each split of the parts that it leaves possible takes a trial."""
        groups = self._groups_after(watched)
        if len(groups) == 1:
            return
        read = {path for each in seen_in(watched) for path in each.read}
        unread = [group for group in groups if read.isdisjoint(group)]
        if read and unread and self._may_stay_whole(_union(unread)):
            groups = [group for group in groups if group not in unread]
        elif len(groups) > _MOST_GROUPS:
            groups = self._without_idle(groups, unread)
        if len(groups) > _MOST_GROUPS:
            raise Refused(Verdict.TWO_SETS)
        for side, other in _splits(groups):
            if not (self._is_paired(side) or self._may_stay_whole(side) or self._may_stay_whole(other)):
                raise Refused(Verdict.TWO_SETS)

    def _groups_after(self, watched: Trial) -> list[Group]:
        gather = self._trials.search.gather
        groups = Groups(path for own in gather([path for rows in self._own for path in rows.parts]) for path in own)
        for group in (group for each in seen_in(watched) for group in each.groups):
            groups.join(group)
        if len(groups.all) > 1:
            for group in (group for own in gather([*map(self._stacked_parts, self._own)]) for group in own):
                groups.join(group)
        return groups.all

    def _stacked_parts(self, rows: Rows) -> list[Path]:
        """What a loader has stacked from the same samples is paired, whatever the step does with it."""
        tensors = {path: part for path, part in rows.parts.items() if isinstance(part, Tensor)}
        return [*tensors] if self._trials.search.context.batch_indices.stacked_together([*tensors.values()]) else []

    def _without_idle(self, groups: list[Group], candidates: list[Group]) -> list[Group]:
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
        counts = self._trials.lineup.counts
        orders = self._still.orders
        whole = {key: (*order, *sorted(set(range(counts[key])) - set(order))) for key, order in orders.items()}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of sizes that differ, which is this trial's doing
                trial = self._trials.arranged(replace(self._still, apart=side, apart_orders=whole))
        except Refused:  # some rank has raised, and left the others at a collective
            if self._trials.search.context.is_sharded:
                raise Refused(Verdict.TWO_SETS) from None
            trial = None
        if trial is not None and not any(each.raised for each in seen_in(trial)):
            return self._trials.distance(self._reference(), trial) <= 1
        # The step needs one entry a row, then. If all are alike, it cannot matter which ones go.
        parts = (part for rows in self._own for path, part in rows.parts.items() if path in side)
        return all(self._trials.search.gather(all(map(_has_equal_rows, parts))))


def _has_equal_rows(part: Any) -> bool:
    """Leaves out values that are not finite, which are what the rows are dropped for."""
    if not is_dense(part):
        return False
    sound = part[part.isfinite().reshape(len(part), -1).all(1)] if part.numel() else part
    return bool((sound == sound[:1]).all()) and (len(sound) > 0 or bool((part == part[:1]).all()))


def _union(groups: list[Group] | tuple[Group, ...]) -> Group:
    return frozenset[Path]().union(*groups)


def _splits(groups: list[Group]) -> Iterator[tuple[Group, Group]]:
    """Each way to split them in two."""
    everything = _union(groups)
    for size in range(1, len(groups)):
        for chosen in combinations(groups[1:], size):
            yield _union(chosen), everything - _union(chosen)
