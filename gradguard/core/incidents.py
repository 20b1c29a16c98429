"""The one place that builds an incident."""

from __future__ import annotations

from dataclasses import replace

from gradguard.checks.check import Problem
from gradguard.records import reasons
from gradguard.records.causes import cause_of
from gradguard.records.causes.transient import Transient
from gradguard.records.incident import Action, Incident, worst_of
from gradguard.repair.rule import Rules


def make_incident(number: int, problem: Problem, action: Action, rules: Rules) -> Incident:
    """The record of a problem and its action. Carrying out a rollback or a halt may add to it."""
    result = problem.result
    incident = Incident(
        number,
        action,
        culprits=result.culprits,
        symptoms=problem.symptoms,
        reason=result.reason.text if result.reason else "",
        reason_codes=result.reason.codes if result.reason else (),
        replays=result.replays,
        rank=result.rank,
        path=result.path,
        advice=result.advice,
    )
    incident = replace(incident, cause=Transient.name if result.is_transient else cause_of(incident))
    if result.repair is None:
        return incident

    advice = result.advice or rules.advise(result.culprits)
    incident = replace(incident, advice=advice, cause=rules.cause_proven_by(result.repair) or incident.cause)
    if action != "repaired":
        return incident
    for rule in rules.batch_rules_in(result.repair):
        incident = replace(incident, **rule.losses(result.reports))
    return replace(incident, fidelity=worst_of(report.fidelity for report in result.reports))


def unchecked_skip(number: int, symptoms: tuple[str, ...]) -> Incident:
    """The skip of a bad step whose examination has failed. It asks no cause or rule, since one may be what failed."""
    reason = reasons.UNCHECKED
    return Incident(number, "skipped", symptoms=symptoms, reason=reason.text, reason_codes=reason.codes)
