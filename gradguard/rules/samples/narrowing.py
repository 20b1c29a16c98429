"""Find which of the suspected rows are bad. A row whose NaN the step fills in or masks is suspected too, and stays.

A row counts as bad only if adding it to rows on which the step is sound makes the step fail.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gradguard.repair.rule import Trial
from gradguard.rules.samples.arranging import Arrangement
from gradguard.rules.samples.marks import BatchKey, Row
from gradguard.rules.samples.trials import Trials
from gradguard.rules.samples.verdict import DropRefused, RowVerdict

_FEW = 7
"""How many sound rows of each batch go with a suspected one, in a trial that is to be cheap."""
_ENOUGH_TO_START = 3
"""A batch with fewer rows above suspicion starts with some suspected ones too."""


class Narrowing:
    """Sorts the suspected rows into bad and sound, in few trials. Use it on all ranks together."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._counts = trials.step_rows.counts
        self._shared_by = trials.step_rows.suspected
        self._done: dict[tuple[Row, ...], Trial] = {}

    def bad_rows(self) -> frozenset[Row]:
        """The suspected rows that make the step fail.

        A lone suspect takes no trial here: the step fails with it, and the caller shows it sound without.
        """
        if len(self._shared_by) == 1:
            return frozenset(self._shared_by)
        # The commonest gaps first, since the step is likeliest to handle those.
        suspected = sorted(self._shared_by, key=lambda row: (-self._shared_by[row], row))
        sound = self._to_start_with(suspected)
        few = [row for rows in _by_batch(sound).values() for row in rows[:_FEW]]
        pending = [row for row in suspected if row not in sound]
        bad: list[Row] = []
        while pending:
            row = pending.pop(0)
            is_all_that_is_left = not (pending or bad)
            if is_all_that_is_left or self._is_bad(row, few, sound):
                bad.append(row)
            else:
                sound.append(row)
                count = self._count_handled(pending, sound, holds_a_bad_row=not bad)
                sound += pending[:count]
                del pending[:count]
        return frozenset(bad)

    def _to_start_with(self, suspected: list[Row]) -> list[Row]:
        """The rows above suspicion. Where nearly all rows of a batch have a gap, also those with the commonest."""
        every = (Row(*key, number) for key, count in self._counts.items() for number in range(count))
        clean = [row for row in every if row not in self._shared_by]
        clean_in = _by_batch(clean)
        commonest = _by_batch(suspected)
        short = [key for key in commonest if len(clean_in[key]) < _ENOUGH_TO_START]
        up_to_half: list[Row] = []
        for key in short:
            missing = max(self._counts[key] // 2 - len(clean_in[key]), 0)
            up_to_half += commonest[key][:missing]
        up_to_one = [commonest[key][0] for key in short if not clean_in[key]]
        for more in (up_to_half, up_to_one):
            if not more or not self._fails(clean + more):
                return clean + more
        raise DropRefused(RowVerdict.NONE_LEFT)

    def _is_bad(self, row: Row, few: list[Row], sound: list[Row]) -> bool:
        """Whether adding the row makes a sound batch fail. A few rows can show it bad, but only all can clear it."""
        if not self._fails(_padded(few, row)) and self._fails([*few, row]):
            return True
        if not self._fails([*sound, row]):
            return False
        self._trials.require_sound(self._trial_on(_padded(sound, row)))
        return True

    def _count_handled(self, pending: list[Row], sound: list[Row], holds_a_bad_row: bool) -> int:
        """How many of the first pending rows leave the step sound. The first guess is all but the rarest."""
        most = len(pending) - 1 if holds_a_bad_row else len(pending)
        guess = sum(self._shared_by[row] > self._shared_by[pending[-1]] for row in pending)
        if guess and not self._fails(sound + pending[:guess]):
            return guess
        least = 0
        if guess:
            most = guess - 1
        while least < most:
            middle = (least + most + 1) // 2
            if self._fails(sound + pending[:middle]):
                most = middle - 1
            else:
                least = middle
        return least

    def _fails(self, rows: list[Row]) -> bool:
        return self._trials.fails(self._trial_on(rows))

    def _trial_on(self, rows: list[Row]) -> Trial:
        """The trial on just these rows, which is made only once."""
        key = tuple(sorted(rows))
        if key not in self._done:
            orders = {batch: tuple(row.number for row in own) for batch, own in _by_batch(key).items()}
            self._done[key] = self._trials.arranged(Arrangement(orders))
        return self._done[key]


def _padded(sound: list[Row], row: Row) -> list[Row]:
    """With a copy of a sound row in the place of `row`, so that the batch's size cannot be what makes a trial fail."""
    return [*sound, next(other for other in sound if other.batch == row.batch)]


def _by_batch(rows: Iterable[Row]) -> defaultdict[BatchKey, list[Row]]:
    batches = defaultdict[BatchKey, list[Row]](list)
    for row in rows:
        batches[row.batch].append(row)
    return batches
