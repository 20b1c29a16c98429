"""The ranks' vote on a step: one collective, and a second only if some rank has a symptom."""

from __future__ import annotations

import math

from gradguard.checks.measurements import Measurements, Mends
from gradguard.ranks import pooled
from gradguard.records.incident import FIDELITIES, worst_of
from gradguard.repair.context import RunContext
from gradguard.repair.plan import Plan

_FLAGS = ("saw_huge_values", "is_unproven", "is_scaled", "is_unchecked")
"""Each is true on all ranks if it is on one."""


def vote(measured: Measurements, context: RunContext, swaps: Plan) -> None:
    """Make this rank's measurements those of all ranks. `swaps` holds every site that may have mended the step."""
    ranks = context.ranks
    if ranks.size == 1:
        return
    mends = measured.mends
    ballot = [
        bool(measured.symptoms),
        *(getattr(measured, flag) for flag in _FLAGS),
        *(fidelity == mends.fidelity for fidelity in FIDELITIES),
        *(site in mends.sites for site in swaps.swapped),
    ]
    loss, squares, *counts = ranks.total([measured.loss, measured.gradient_norm * measured.gradient_norm, *ballot])

    measured.loss = loss / ranks.size
    measured.gradient_norm = math.sqrt(squares if context.is_sharded else squares / ranks.size)
    ayes = map(bool, counts)  # read in the order of the ballot
    has_symptoms = next(ayes)
    for flag in _FLAGS:
        setattr(measured, flag, next(ayes))
    worst = worst_of([fidelity for fidelity in FIDELITIES if next(ayes)])
    measured.mends = Mends(tuple(site for site in swaps.swapped if next(ayes)), worst, mends.shares)
    if has_symptoms:
        measured.symptoms_by_rank = ranks.gather(measured.symptoms)
        measured.symptoms = pooled(measured.symptoms_by_rank)
