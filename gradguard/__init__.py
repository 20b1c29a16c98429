"""Finds the op behind a NaN gradient, swaps it, replays the step and keeps training."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradguard.records.errors import GuardWarning, TrainingHalted
from gradguard.records.incident import Culprit, Incident
from gradguard.state.replaying import is_replaying

if TYPE_CHECKING:
    from gradguard import ops
    from gradguard.callbacks import GradGuard
    from gradguard.loops.huggingface import protect
    from gradguard.optimizer import GuardedOptimizer
    from gradguard.policy import Policy, PolicyError
    from gradguard.reproduction import replay
    from gradguard.rules.registered.registry import register

__all__ = [
    "Culprit",
    "GradGuard",
    "GuardWarning",
    "GuardedOptimizer",
    "Incident",
    "Policy",
    "PolicyError",
    "TrainingHalted",
    "is_replaying",
    "ops",
    "protect",
    "register",
    "replay",
]

# torch and Lightning take seconds to import, which the command line and the TensorBoard tab should not pay.
_ON_DEMAND = {
    "GradGuard": "gradguard.callbacks",
    "GuardedOptimizer": "gradguard.optimizer",
    "Policy": "gradguard.policy",
    "PolicyError": "gradguard.policy",
    "protect": "gradguard.loops.huggingface",
    "register": "gradguard.rules.registered.registry",
    "replay": "gradguard.reproduction",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("gradguard.ops")
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'gradguard' has no attribute {name!r}")
    return getattr(import_module(_ON_DEMAND[name]), name)
