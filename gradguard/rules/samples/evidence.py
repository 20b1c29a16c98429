"""Show that a batch's rows are samples, and not time or a graph's nodes, and that the step can do without some."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from gradguard.repair.plan import Plan
from gradguard.repair.rule import Trial
from gradguard.rules.samples.arranging import Arrangement, Noise, Orders
from gradguard.rules.samples.marks import Row
from gradguard.rules.samples.second_sets import SecondSets
from gradguard.rules.samples.shuffles import shuffles_for
from gradguard.rules.samples.totals import possible_totals
from gradguard.rules.samples.trials import CLEARLY, Trials, seen_in
from gradguard.rules.samples.verdict import Refused, Verdict
from gradguard.state.batches import Variables, named_tensors
from gradguard.state.rows import Path, Rows, length_of
from gradguard.tensors import is_dense

_FEWEST_TO_SHUFFLE = 3


class Evidence:
    """Use it on all ranks together. Each method raises `Refused` unless its trials show what it is asked."""

    def __init__(self, trials: Trials, bad: frozenset[Row], expects_noise: bool = True) -> None:
        """Watching for noise costs time. Unwatched noise can only make a shuffle matter, and so the proof fail."""
        self.needed_the_watch = False
        """Whether the proof found noise, or made use of knowing that there is none."""
        self._noise = Noise.FOLLOWS_ROWS if expects_noise else Noise.AS_DRAWN
        self._trials = trials
        self._gather = trials.search.gather
        self._counts = trials.lineup.counts
        self._kept = trials.orders_without(bad)
        self._losing = {row[:2] for row in bad}
        self._own = {key: rows for key, rows in trials.lineup.own.items() if key in self._losing}

    def allows_the_drop(self, plan: Plan) -> None:
        """The whole proof, on this step. Where it can, it ends with a trial under `plan`, which drops the rows."""
        self._require_enough_rows()
        # The few that are left may be a single group, in which no order matters.
        if any(len(self._kept[key]) <= max(self._counts[key] // 2, _FEWEST_TO_SHUFFLE) for key in self._losing):
            filled, shuffled = self._shuffled(self._filled())
            self._require_no_order(self._trials.arranged(filled), shuffled)
        usual, shuffled = self._shuffled(self._kept)
        seen = seen_in(shuffled[0])
        still = replace(usual, noise=Noise.STILL)
        self.needed_the_watch = any(each.drew_noise for each in seen)
        is_quiet = self._noise is Noise.FOLLOWS_ROWS and not self.needed_the_watch

        @cache
        def without_noise() -> Trial:
            self.needed_the_watch = True
            return shuffled[0] if is_quiet else self._trials.arranged(still)

        try:
            self._require_no_totals(still, without_noise)
            SecondSets(self._trials, still, without_noise).rule_out(shuffled[0])
        except Refused:  # if the order matters, that is the reason to give
            self._require_no_order(self._trials.arranged(usual), shuffled)
            raise
        is_as_it_will_run = not (usual.clears_gradients or any(each.held_noise for each in seen))
        self._require_no_order(
            self._trials.under(plan) if is_as_it_will_run else self._trials.arranged(usual), shuffled
        )

    def suggests_a_drop(self) -> None:
        """Enough for a report's advice. Batches keep their size and their values, as the policy allows no other."""
        self._require_enough_rows()
        usual, shuffled = self._shuffled(self._filled())
        self._require_no_order(self._trials.arranged(usual), shuffled)
        if self._possible_totals():
            raise Refused(Verdict.TOTALS)

    def _require_enough_rows(self) -> None:
        """A batch that is too small to shuffle is judged by the step's others of its layout."""
        layouts = self._trials.lineup.layouts
        if not all(self._kept.values()):
            raise Refused(Verdict.NONE_LEFT)
        shuffled = {layouts[key] for key, order in self._kept.items() if len(order) >= _FEWEST_TO_SHUFFLE}
        if not shuffled.issuperset(layouts[key] for key in self._losing):
            raise Refused(Verdict.TOO_FEW)

    def _filled(self) -> Orders:
        """Copies of good rows make up for the bad."""
        return {key: tuple(islice(cycle(order), self._counts[key])) for key, order in self._kept.items()}

    def _shuffled(self, orders: Orders) -> tuple[Arrangement, list[Trial]]:
        """The trials of these rows in other orders, and the arrangement to compare them with."""
        usual = Arrangement(orders, noise=self._noise)
        shuffles = shuffles_for(orders)
        first = self._trials.arranged(replace(usual, shuffles=shuffles[0], watches_pairing=True))
        self._trials.require_sound(first)
        if first.symptoms:  # for another rule to mend, but it would hide what the order does to the gradient
            usual = replace(usual, clears_gradients=True)
            first = self._trials.arranged(replace(usual, shuffles=shuffles[0], watches_pairing=True))
        return usual, [first, *(self._trials.arranged(replace(usual, shuffles=each)) for each in shuffles[1:])]

    def _require_no_order(self, usual: Trial, shuffled: list[Trial]) -> None:
        self._trials.require_sound(usual)
        effect = max(self._trials.distance(usual, each) for each in shuffled)
        if effect <= 1:
            return
        if effect <= CLEARLY or any(each.missed_noise for each in seen_in(shuffled[0])):
            raise Refused(Verdict.UNCLEAR)
        may_be_sliced = any(self._gather(any(map(_may_be_sliced, self._own.values()))))
        raise Refused(Verdict.INDEXED if may_be_sliced else Verdict.ORDERED)

    def _require_no_totals(self, still: Arrangement, reference: Callable[[], Trial]) -> None:
        if totals := self._possible_totals():
            altered = self._trials.arranged(replace(still, altered=totals))
            if self._trials.distance(reference(), altered) > 1:
                raise Refused(Verdict.TOTALS)

    def _possible_totals(self) -> frozenset[Path]:
        batch_indices = self._trials.search.context.batch_indices
        own = {
            path for key, rows in self._own.items() for path in possible_totals(rows, self._kept[key], batch_indices)
        }
        return frozenset[Path]().union(*self._gather(own))


def require_no_table_of_rows(trials: Trials) -> None:
    """A collective. A batch that refers to its rows by number gets no trial, in which those numbers would be wrong."""
    suspected = {row[:2] for row in trials.lineup.rows}
    own = [_objection_to(rows) for key, rows in trials.lineup.own.items() if key in suspected]
    for objection in (each for objections in trials.search.gather(own) for each in objections):
        if objection is not None:
            raise Refused(objection)


def is_a_graph(batch: Any, nodes: int) -> bool:
    """Whether it holds edges between so many nodes: pairs of their numbers, or a sparse square."""

    def holds_edges(path: str, tensor: Tensor) -> bool:
        if tensor.is_nested or tensor.dim() != 2:
            return False
        if tensor.layout is not torch.strided:
            return tensor.shape == (nodes, nodes)
        is_pairs = tensor.dtype is torch.int64 and len(tensor) == 2 != nodes and tensor.numel() > 0
        return is_pairs and ("edge" in path or 0 <= int(tensor.min()) <= int(tensor.max()) < nodes)

    return any(holds_edges(*each) for each in named_tensors(batch))


def _objection_to(rows: Rows) -> Verdict | None:
    if is_a_graph(rows.batch, rows.count):
        return Verdict.NODES
    tensors = [each for _, each in named_tensors(rows.batch) if is_dense(each) and each.dim()]
    others = [len(each) for each in tensors if len(each) != rows.count]
    # A table that refers to rows shows nothing while it is empty, and offsets must not be shuffled.
    offsets = (each for each in tensors if len(each) == rows.count and _is_index(each) and others)
    if 0 in others or any(e[0] == 0 and (e.diff() >= 0).all() and rows.count <= e[-1] <= max(others) for e in offsets):
        return Verdict.INDEXED
    return None


def _is_index(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64)


def _may_be_sliced(rows: Rows) -> bool:
    """A closure may read a whole dataset, and take its batch from that. Then order matters though rows are samples."""
    values = rows.batch.values() if isinstance(rows.batch, Variables) else ()
    return any(
        type(each) is int or (isinstance(each, Tensor) and _is_index(each) and length_of(each) != rows.count)
        for each in values
    )
