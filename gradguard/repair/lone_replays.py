"""Ask a replay why a step raised, or gave no gradient. No other rank joins it, and nothing of it is kept."""

from __future__ import annotations

from torch import OutOfMemoryError

from gradguard.diagnosis.culprits import merged
from gradguard.diagnosis.raised import may_come_from_a_nan
from gradguard.records import reasons
from gradguard.records.errors import TrainingHalted, headline_of
from gradguard.records.reasons import Reason
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.repair.replays import BadStep, Replays
from gradguard.repair.result import RepairResult
from gradguard.repair.side_effects import SideEffectAhead

_RAISED = Reason("raised", "the forward pass raised on a non-finite value: {error}")
_RAISED_FOR_SWAPS = Reason(
    "raised_for_swaps", "the step raises only with the guard's swaps, which change its values: {error}"
)
_ABOUT_VALUES = (RuntimeError, TypeError, ValueError, ArithmeticError)


def explain_exception(step: BadStep, error: Exception) -> RepairResult | None:
    """Name the NaN that made the first pass raise. None if there is none."""
    reports, again = _replay(step, step.swaps, may_be_healthy=not may_come_from_a_nan(error))
    if not reports or type(again) not in (type(error), SideEffectAhead):
        return None
    last = reports[-1]
    if not last.raised_for_a_nan:
        return _given_up(step, [last], reasons.RAISED_ITSELF)
    reason = _RAISED.format(error=headline_of(error))
    return RepairResult(reason, merged([last.unmended]), last.path, step.context.ranks.rank, replays=1)


def explain_missing_gradient(step: BadStep) -> RepairResult | None:
    """Name the non-finite value on which a batch gave up. None if none did."""
    reports, _ = _replay(step, step.swaps, may_be_healthy=True)
    return _given_up(step, reports, reasons.GAVE_UP)


def blame_swaps(step: BadStep, error: Exception) -> RepairResult | None:
    """Find out whether the pass raises with the swaps that change values, and not without. For a single process."""
    changing = Plan(frozenset((use, site) for use, site in step.swaps.entries if use.changes_values))
    if not changing or not isinstance(error, _ABOUT_VALUES) or isinstance(error, TrainingHalted | OutOfMemoryError):
        return None
    _, with_swaps = _replay(step, step.swaps)
    if type(with_swaps) is not type(error):
        return None
    reports, without_swaps = _replay(step, step.swaps - changing)
    if without_swaps is not None and not (reports and reports[-1].raised_for_a_nan):
        return None
    return RepairResult(_RAISED_FOR_SWAPS.format(error=headline_of(error)), replays=2, is_lost=True)


def _given_up(step: BadStep, reports: list[PassReport], reason: Reason) -> RepairResult | None:
    culprits = merged(report.gave_up_on for report in reports)
    return RepairResult(reason, culprits, rank=step.context.ranks.rank, replays=1, gave_up=True) if culprits else None


def _replay(step: BadStep, plan: Plan, may_be_healthy: bool = False) -> tuple[list[PassReport], BaseException | None]:
    replays = Replays(step)
    try:
        replays.begin()
        return replays.replayer.alone(plan, may_be_healthy)
    finally:
        replays.go_back()
