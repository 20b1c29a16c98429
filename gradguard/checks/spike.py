"""Notice a finite outlier in the loss or the gradient norm, if the policy sets `spike`."""

from __future__ import annotations

import math
from collections import deque

from torch.optim import Optimizer

from gradguard.checks.check import Check, CheckedStep, Problem
from gradguard.checks.measurements import Measurements
from gradguard.policy import SpikePolicy
from gradguard.records.incident import SPIKE
from gradguard.records.reasons import Reason, joined
from gradguard.repair.context import RunContext
from gradguard.repair.result import RepairResult

_ENOUGH_STEPS = 20
_LEAST_SPREAD = 0.01  # of the mean, or a flat curve would make any change a spike


class Spike(Check):
    is_ever_due = False  # a step that has its totals is never routine

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.needs_totals = context.policy.spike is not None
        self._curves: dict[Optimizer, tuple[_Curve, _Curve]] = {}

    def review(self, step: CheckedStep, measured: Measurements) -> Problem | None:
        policy = self.context.policy.spike
        if policy is None or not measured.has_totals or step.is_withheld:
            return None
        if step.optimizer not in self._curves:
            self._curves[step.optimizer] = _Curve("loss", policy), _Curve("gradient norm", policy)
        losses, norms = self._curves[step.optimizer]
        outliers = [*filter(None, [losses.add(measured.loss), norms.add(measured.gradient_norm)])]
        return Problem((SPIKE,), RepairResult(joined(*outliers))) if outliers else None


class _Curve:
    """The recent values of one quantity."""

    def __init__(self, name: str, policy: SpikePolicy) -> None:
        self._name = name
        self._sigmas = policy.sigmas
        self._enough = min(max(policy.window // 2, 2), _ENOUGH_STEPS)
        self._recent = deque[float](maxlen=policy.window)

    def add(self, value: float) -> Reason | None:
        """Take in a step's value, and say so if it stands out."""
        recent = self._recent
        reason = None
        if len(recent) >= self._enough:
            mean = sum(recent) / len(recent)
            variance = sum((past - mean) * (past - mean) for past in recent) / (len(recent) - 1)
            spread = max(variance**0.5, _LEAST_SPREAD * abs(mean))
            limit = mean + self._sigmas * spread
            if spread and value > limit:
                text = f"the {self._name} is {value:.3g}, where recent steps had {mean:.3g} ± {spread:.2g}"
                reason = Reason("spike", text)
                value = limit  # a lasting rise becomes the norm by degrees, and one spike hides no other
        if math.isfinite(value):
            recent.append(value)
        return reason
