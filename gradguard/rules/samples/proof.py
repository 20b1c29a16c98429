"""Show that a batch's rows are samples, and not time or a graph's nodes, and that the step can do without some."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import cycle, islice

from gradguard.repair.plan import Plan
from gradguard.repair.rule import Trial
from gradguard.rules.samples.arranging import Arrangement, NoiseMode, Orders
from gradguard.rules.samples.marks import Row
from gradguard.rules.samples.row_numbers import may_be_sliced
from gradguard.rules.samples.second_sets import SecondSets
from gradguard.rules.samples.shuffles import shuffles_for
from gradguard.rules.samples.totals import possible_totals
from gradguard.rules.samples.trials import CLEARLY, Trials, notes_in
from gradguard.rules.samples.verdict import DropRefused, RowVerdict
from gradguard.state.rows import Path

_FEWEST_TO_SHUFFLE = 3


class DropProof:
    """The trials which show that the step may do without its bad rows. Use it on all ranks together.

    Each method raises `DropRefused` unless its trials show what it is asked.
    """

    def __init__(self, trials: Trials, bad: frozenset[Row], expects_noise: bool = True) -> None:
        """Make no trial yet.

        Args:
            expects_noise: Whether to watch for noise, which costs time. Unwatched noise can only make a shuffle
                matter, and so the proof fail.
        """
        self.needed_the_watch = False
        """Whether the proof found noise, or made use of knowing that there is none."""
        self._noise = NoiseMode.FOLLOWS_ROWS if expects_noise else NoiseMode.AS_DRAWN
        self._trials = trials
        self._gather = trials.search.gather
        self._counts = trials.step_rows.counts
        self._kept = trials.orders_without(bad)
        self._losing = {row.batch for row in bad}
        """The batches that lose a row."""
        self._own = {key: rows for key, rows in trials.step_rows.own.items() if key in self._losing}

    def prove(self, plan: Plan) -> None:
        """Make the whole proof, on this step. Where it can, it ends with a trial under `plan`, which drops the rows."""
        self._require_enough_rows()
        # The few that are left may be a single group, in which no order matters.
        if any(len(self._kept[key]) <= max(self._counts[key] // 2, _FEWEST_TO_SHUFFLE) for key in self._losing):
            filled, shuffled = self._shuffled(self._filled())
            self._require_no_order(self._trials.arranged(filled), shuffled)

        usual, shuffled = self._shuffled(self._kept)
        notes = notes_in(shuffled[0])
        still = replace(usual, noise=NoiseMode.STILL)
        self.needed_the_watch = any(note.drew_noise for note in notes)
        is_quiet = self._noise is NoiseMode.FOLLOWS_ROWS and not self.needed_the_watch

        @cache
        def without_noise() -> Trial:
            """The trial to compare others with. It is made only if one of the next two tests asks for it."""
            self.needed_the_watch = True
            return shuffled[0] if is_quiet else self._trials.arranged(still)

        try:
            self._require_no_totals(still, without_noise)
            SecondSets(self._trials, still, without_noise).rule_out(shuffled[0])
        except DropRefused:  # if the order matters, that is the reason to give
            self._require_no_order(self._trials.arranged(usual), shuffled)
            raise

        is_as_it_will_run = not (usual.clears_gradients or any(note.held_noise for note in notes))
        unshuffled = self._trials.under(plan) if is_as_it_will_run else self._trials.arranged(usual)
        self._require_no_order(unshuffled, shuffled)

    def prove_for_advice(self) -> None:
        """Show enough for a report's advice. Batches keep their size and values, as the policy allows no other."""
        self._require_enough_rows()
        usual, shuffled = self._shuffled(self._filled())
        self._require_no_order(self._trials.arranged(usual), shuffled)
        if self._possible_totals():
            raise DropRefused(RowVerdict.TOTALS)

    def _require_enough_rows(self) -> None:
        """Refuse if too few rows are left to shuffle. The step's other batches of that layout can stand in."""
        layouts = self._trials.step_rows.layouts
        if not all(self._kept.values()):
            raise DropRefused(RowVerdict.NONE_LEFT)
        shuffled = {layouts[key] for key, order in self._kept.items() if len(order) >= _FEWEST_TO_SHUFFLE}
        if not shuffled.issuperset(layouts[key] for key in self._losing):
            raise DropRefused(RowVerdict.TOO_FEW)

    def _filled(self) -> Orders:
        """Each batch at its full size, with copies of good rows to make up for the bad."""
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
        others = [self._trials.arranged(replace(usual, shuffles=shuffle)) for shuffle in shuffles[1:]]
        return usual, [first, *others]

    def _require_no_order(self, usual: Trial, shuffled: list[Trial]) -> None:
        """Refuse if a shuffle changes the step by more than rounding can."""
        self._trials.require_sound(usual)
        effect = max(self._trials.distance(usual, trial) for trial in shuffled)
        if effect <= 1:
            return
        if effect <= CLEARLY or any(note.missed_noise for note in notes_in(shuffled[0])):
            raise DropRefused(RowVerdict.UNCLEAR)
        may_slice_here = any(map(may_be_sliced, self._own.values()))
        may_slice = any(self._gather(may_slice_here))
        raise DropRefused(RowVerdict.INDEXED if may_slice else RowVerdict.ORDERED)

    def _require_no_totals(self, still: Arrangement, reference: Callable[[], Trial]) -> None:
        """Refuse if the step changes when the values that may be totals of the rows do."""
        if totals := self._possible_totals():
            altered = self._trials.arranged(replace(still, altered=totals))
            if self._trials.distance(reference(), altered) > 1:
                raise DropRefused(RowVerdict.TOTALS)

    def _possible_totals(self) -> frozenset[Path]:
        """The values that may be such totals, on any rank. A collective."""
        batch_indices = self._trials.search.context.batch_indices
        own = {
            path for key, rows in self._own.items() for path in possible_totals(rows, self._kept[key], batch_indices)
        }
        return frozenset[Path]().union(*self._gather(own))
