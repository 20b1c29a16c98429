"""What becomes of an exception in a step's first pass. Only one that a NaN has caused is the guard's business."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from gradguard.checks.check import Problem
from gradguard.diagnosis.raised import kind_of, may_be_an_own_check, may_come_from_a_nan
from gradguard.ranks import Ranks
from gradguard.records.causes.divergence import Divergence
from gradguard.records.errors import TrainingHalted, warn_of
from gradguard.records.incident import EXCEPTION, LOSS, Incident
from gradguard.repair.lone_replays import blame_swaps, explain_exception
from gradguard.repair.result import RepairResult

if TYPE_CHECKING:
    from gradguard.core.step import Step


def absorbed(step: Step, error: Exception) -> RepairResult | None:
    """The NaN behind an exception, if the step can go on to its check. Otherwise the exception is to go on."""
    try:
        result = _explain(step, error)
    except Exception as failure:
        warn_of(repr(failure))
        return None
    if result is None:
        return None

    symptoms = (LOSS, EXCEPTION) if result.gave_up else (EXCEPTION,)
    incident = step.guard.incident_for(step.number, Problem(symptoms, result))
    is_unwanted = (may_come_from_a_nan(error) and not result.gave_up) or result.is_lost
    # Any other ranks are waiting in a collective, where no vote can reach them.
    if is_unwanted and not step.guard.context.has_peers and incident.action != "observed":
        return result
    _attach_diagnosis(step, error, incident)
    return None


def _explain(step: Step, error: Exception) -> RepairResult | None:
    guard = step.guard
    result = None
    if may_come_from_a_nan(error) and not (step.record.error or step.loop.why_no_replay()):
        result = explain_exception(step.for_replays(), error)
    elif may_be_an_own_check(error) and not isinstance(error, TrainingHalted):
        result = guard.backoff.ask(kind_of(error), step.for_replays(), partial(explain_exception, error=error))
    if result is None and step.passes and not (guard.context.has_peers or step.why_no_replay()):
        result = blame_swaps(step.for_replays(), error)
    return result


def _attach_diagnosis(step: Step, error: Exception, incident: Incident) -> None:
    """Record that the run ends here, and add what is known to the exception. On this rank alone."""
    guard = step.guard
    incident = guard.divergence.explained(incident, Ranks(), step.loop.optimizers(), step.loop.batches)
    incident = replace(incident, action="halted", left_bad_weights=incident.cause == Divergence.name)
    recorded = guard.counters.record(incident, step.loop.chart_step)
    error.add_note(guard.reporter.halt_message(recorded))
