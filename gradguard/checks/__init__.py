"""The checks of a step. Each has a file here, notices one symptom, and owns what it must remember to do so."""

from __future__ import annotations

from gradguard.checks.bad_weights import BadWeights
from gradguard.checks.check import Check
from gradguard.checks.frozen_weights import FrozenWeights
from gradguard.checks.missing_gradient import MissingGradient
from gradguard.checks.non_finite import NonFinite
from gradguard.checks.spike import Spike

CHECKS: list[type[Check]] = [
    NonFinite,
    MissingGradient,
    BadWeights,
    Spike,
    FrozenWeights,
]
"""In the order in which they see a step. None reviews a step that an earlier one has had undone."""
