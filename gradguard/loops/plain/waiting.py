"""A step with no closure cannot be replayed, but faults come back. This is the wait for that, the same on every rank.

The first bad step is seen only when it is over, so the next ones are traced. The second names its line, and the rules
propose candidates. From the third on those mend within the pass, and the ones that do become swaps.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

from gradguard.records.incident import Culprit
from gradguard.repair.plan import NOTHING, Plan

FIRST_WAIT, LONGEST_WAIT = 200, 6400
"""In steps."""
_MOST_IN_A_ROW = 4


class Wait:
    def __init__(self) -> None:
        self.length, self.steps_left = FIRST_WAIT, 0
        self.candidates = NOTHING
        self.culprits: tuple[Culprit, ...] = ()
        """What the candidates were proposed for."""
        self._refuted = NOTHING
        self._is_answered = self._is_for_an_overflow = self._has_named_a_loss = False
        self._overflowed_at = math.inf
        self._spoiled_buffers_at = deque[int](maxlen=_MOST_IN_A_ROW + 1)

    def allows_a_repair_of_buffers(self, number: int) -> bool:
        """Not on step after step: the fault is then in the passes that are kept, and the buffers would never move."""
        self._spoiled_buffers_at.append(number)
        return len(self._spoiled_buffers_at) <= _MOST_IN_A_ROW or number - self._spoiled_buffers_at[0] > _MOST_IN_A_ROW

    @property
    def is_on(self) -> bool:
        return self.steps_left > 0

    def count_step(self, was_traced: bool) -> None:
        self.steps_left -= was_traced and self.is_on
        if was_traced and not self.is_on:
            self.candidates, self._refuted = self.candidates - self._refuted, NOTHING
            if not any(use.is_swap for use in self.candidates.uses):
                self._drop_candidates()
            if not self._is_answered:
                self.length = min(2 * self.length, LONGEST_WAIT)

    def begin(self) -> None:
        self.steps_left, self._is_answered, self._is_for_an_overflow = self.length, False, False

    def after_a_bad_loss(self) -> None:
        """Its gradients were finite, so nothing is lost by naming only the first such loss."""
        if not self._has_named_a_loss:
            self.begin()

    def after_an_overflow(self, scale: float) -> None:
        """A scaler overflows again each time its scale has grown back. Only one that keeps falling hints at a fault."""
        if scale < self._overflowed_at:
            self.begin()
            self._is_for_an_overflow = True
        self._overflowed_at = scale

    def after_a_proven_overflow(self, scale: float) -> None:
        self._overflowed_at = scale
        if self._is_for_an_overflow:
            self.steps_left, self._is_answered = 0, True

    def after_naming(self, culprits: Sequence[Culprit], proposed: Plan, failed: Plan, is_only_the_loss: bool) -> None:
        """`failed` are the candidates that had their chance at these culprits."""
        self._is_answered, self._is_for_an_overflow = True, False
        self._has_named_a_loss |= is_only_the_loss
        self._refuted |= failed
        if proposed:
            self.candidates, self.steps_left = self.candidates | proposed, self.length
            self.culprits = tuple({each.place: each for each in (*self.culprits, *culprits)}.values())

    def after_mending(self, installed: Plan, was_traced: bool) -> None:
        """Only a traced pass shows all that a later one needs. The rest stay while a culprit has no swap."""
        places = set(map(str, (self.candidates - self._refuted).swapped)) - set(map(str, installed.swapped))
        self.culprits = tuple(each for each in self.culprits if each.phase == "input" or each.place in places)
        if was_traced and not any(each.phase != "input" for each in self.culprits):
            self._drop_candidates()
            self.steps_left, self._is_answered = 0, True

    def _drop_candidates(self) -> None:
        self.candidates, self.culprits = NOTHING, ()
