"""Notice a batch that gave no gradient because the step met a NaN and returned a constant, or nothing."""

from __future__ import annotations

from itertools import pairwise

from gradguard.checks.check import Check, CheckedStep, Problem
from gradguard.checks.measurements import Measurements
from gradguard.records import reasons
from gradguard.records.errors import warn_of
from gradguard.records.incident import GRADIENTS, LOSS
from gradguard.repair.backoff import ReplayBackoff
from gradguard.repair.context import RunContext
from gradguard.repair.lone_replays import explain_missing_gradient
from gradguard.repair.result import RepairResult
from gradguard.state.gradients import gradients_of


class MissingGradient(Check):
    """Only a replay can tell that from a healthy step. No other rank would join it, so this is for one process."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._backoff = ReplayBackoff()

    def is_due(self, step: CheckedStep, measured: Measurements) -> bool:
        if len(step.record.losses) <= 1 and any(measured.norms):
            return False
        return step.is_first_check and not self.context.has_peers and _lacks_a_gradient(step, measured)

    def review(self, step: CheckedStep, measured: Measurements) -> Problem | None:
        if measured.non_finite or not (step.can_be_replayed and self.is_due(step, measured)):
            return None
        try:
            result = self._backoff.ask(None, step.for_replays(), explain_missing_gradient)
        except Exception as error:  # and the first pass's gradients may be gone
            warn_of(repr(error))
            return Problem((GRADIENTS,), RepairResult(reasons.UNCHECKED, is_lost=True))
        return Problem((*step.damage(), LOSS), result) if result else None


def _lacks_a_gradient(step: CheckedStep, measured: Measurements) -> bool:
    """Whether some batch gave none. A closure need not return its loss, and a hinge's gradient may be zero."""
    returned = [loss is not None for loss in step.record.losses]
    if not returned:
        return False
    if not all(returned) and (any(returned) or not any(measured.norms)):
        return True
    left_them_unchanged = any(before == after for before, after in pairwise([[], *step.stamps]))
    return left_them_unchanged or not gradients_of(step.parameters)
