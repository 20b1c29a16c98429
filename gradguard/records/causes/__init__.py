"""The table of causes. The console, the advice and the dashboard all read it."""

from __future__ import annotations

from gradguard.records.causes.bad_input import BadInput
from gradguard.records.causes.cause import Cause
from gradguard.records.causes.divergence import Divergence
from gradguard.records.causes.empty_mean import EmptyMean
from gradguard.records.causes.out_of_range import OutOfRange
from gradguard.records.causes.singularity import Singularity
from gradguard.records.causes.transient import Transient
from gradguard.records.causes.unknown import Unknown
from gradguard.records.incident import WEIGHTS, CauseName, Incident

CAUSES: list[Cause] = [
    BadInput(),
    EmptyMean(),
    OutOfRange(),
    Singularity(),
    Divergence(),
    Transient(),
]
"""An incident gets the first that it shows."""


def cause_named(name: CauseName) -> Cause:
    """The table's entry. A name from a later release is as good as unknown."""
    return next((cause for cause in CAUSES if cause.name == name), Unknown())


def cause_of(incident: Incident) -> CauseName:
    """The cause that one step's own evidence shows."""
    if WEIGHTS in incident.symptoms:  # the culprits have only read them
        return Unknown.name
    return next((cause.name for cause in CAUSES if cause.is_shown_by(incident)), Unknown.name)


def advice_for(incident: Incident) -> str:
    """What to do about an incident: what its rule or check advised, or else what its cause calls for."""
    if incident.advice:
        return incident.advice
    advice = cause_named(incident.cause).advice(incident)
    return f"scale the data, since {incident.unscaled_input}; or {advice}" if incident.unscaled_input else advice
