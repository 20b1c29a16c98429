"""Run the two replays that the verifier needs, and ask it whether a repair may be taken."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from gradguard.records import reasons
from gradguard.records.reasons import Reason
from gradguard.repair.permissions import Accepted
from gradguard.repair.plan import NOTHING
from gradguard.repair.replays import Replay, Replays
from gradguard.repair.verify import Bound, FirstPass, Repeat, verify


@dataclass
class Confirmation:
    """Of the repair that the latest replay has found. Each method is a collective."""

    replays: Replays
    first: FirstPass
    accepted: Accepted
    find_bound: Callable[[], Bound]
    has_raised: bool
    """Whether the first pass ended in an exception."""
    was_traced: bool
    """Whether any replay so far was."""
    wants_own_gradients: bool

    bound: Bound | None = None
    own_gradients: list[Tensor | None] | None = None
    """If wanted, and if the real ones differ: the gradients before the ranks' average and without a loss scale."""

    def refusal_of(self, found: Replay) -> Reason | None:
        """Why the repair may not be taken. With None, the gradients hold it, and `replays.latest` ends with it."""
        step = self.replays.step
        if not self._keeps_the_rates(found):
            return reasons.OTHER_RATES
        self.bound = bound = self.find_bound()
        if self._ends_with_a_pair() and self._refusal_of_latest(bound) is None:
            return None

        plan = step.swaps | found.used
        if not found.is_real:
            if self.wants_own_gradients:
                self.own_gradients = [None if own is None else own.to("cpu", copy=True) for own in step.gradients()]
            self.replays.run(plan, real=True)
        self.replays.run(plan, real=True)
        return self._refusal_of_latest(bound)

    def _keeps_the_rates(self, found: Replay) -> bool:
        """Whether the repaired step changes the learning rates as the step as written does, whose rates stand.

        A mend counts as much as a new value, since a rate may follow the gradient's norm.
        """
        replays = self.replays
        if not found.used:
            return True
        if replays.unrepaired is None and any(found.changes_of_rates):
            replays.run(NOTHING, traced=self.has_raised)
            replays.run(found.plan)  # which must be the latest again
        unchanged = replays.unrepaired
        return unchanged is None or unchanged.changes_of_rates == found.changes_of_rates

    def _ends_with_a_pair(self) -> bool:
        """Whether a rule's last two trials can serve as the two replays. If they agree, so would two that are alike."""
        latest = self.replays.latest
        if self.was_traced or len(latest) < 2:
            return False
        swaps = self.replays.step.swaps
        return all(replay.is_real and not replay.symptoms and replay.used - swaps for replay in latest)

    def _refusal_of_latest(self, bound: Bound) -> Reason | None:
        step = self.replays.step
        context = step.context
        earlier, later = self.replays.latest
        scale = step.loop.scaler.get_scale() if step.loop.scaler else 1
        norm = context.norm_of(step.gradients()) / scale
        rules = context.rules.used_in(earlier.used | later.used)
        repeat = Repeat(earlier, later, rules, step.gradients(), self.replays.first_pass.finds_edits(), norm)
        refusal = (
            lost_state(self.replays)
            or self._out_of_range(later)
            or self._other_draws()
            or verify(self.first, repeat, self.accepted, bound)
        )
        return context.ranks.first(refusal)

    def _out_of_range(self, replay: Replay) -> Reason | None:
        step = self.replays.step
        if not any(rule.exceeds_the_range for rule in step.context.rules.used_in(replay.used)):
            return None
        place = step.record.python.spoiled_now()
        return None if place is None else reasons.OUT_OF_RANGE.format(state=place)

    def _other_draws(self) -> Reason | None:
        # Compiled code draws in its own way, and a pass that raised did not get to all of its draws.
        is_comparable = not (self.first.is_compiled or self.has_raised)
        return reasons.OTHER_DRAWS if is_comparable and self.replays.replayer.drew_otherwise else None


def lost_state(replays: Replays) -> Reason | None:
    """Names state on this rank that the step writes to, and that a replay could not start from."""
    state = replays.first_pass.lost_state()
    return reasons.LOST_STATE.format(state=state) if state else None
