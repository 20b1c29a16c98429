"""Account for the samples that steps were taken without, and halt a run that loses too many."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from gradguard.incident import Incident
from gradguard.policy import SamplesPolicy
from gradguard.repair.findings import Findings


def dropped_in(findings: Sequence[Findings]) -> tuple[tuple[int, int], ...]:
    """Rank by rank. Several replays of one pass count once."""
    return tuple((batch, row) for _, batch, row in sorted({each for one in findings for each in one.left_out}))


class SampleBudget:
    """Healthy steps are not counted, so each is taken to be as large as the largest that lost a sample."""

    def __init__(self, policy: SamplesPolicy) -> None:
        self._policy, self._losses, self._lost, self._step_size = policy, deque[tuple[int, int]](), 0, 0

    def charged(self, incident: Incident, step_size: int) -> Incident:
        """The incident, or a halt in its place if its step would spend the budget."""
        window, self._step_size = self._policy.window, max(self._step_size, step_size)
        self._losses.append((incident.step, len(incident.dropped_samples)))
        self._lost += len(incident.dropped_samples)
        while self._losses[0][0] <= incident.step - window:
            self._lost -= self._losses.popleft()[1]
        if self._lost <= self._policy.max_share * window * self._step_size:
            return incident
        steps = incident.step - self._losses[0][0] + 1
        reason = (
            f"{self._lost:,} samples were bad in the last {steps} steps, and the policy's `samples.max_share` allows "
            f"dropping only {self._policy.max_share:.4g} of the samples of {window} steps"
        )
        return replace(incident, action="halted", fidelity=None, reason=reason, dropped_samples=())
