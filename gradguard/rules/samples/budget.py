"""Account for the samples that steps were taken without, and halt a run that loses too many."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradguard.policy import SamplesPolicy
from gradguard.records.reasons import Reason
from gradguard.repair.pass_report import PassReport
from gradguard.rules.samples.marks import Row


@dataclass(frozen=True)
class LeftOut:
    """The samples that a pass ran without, as its report notes them."""

    rows: tuple[Row, ...] = ()
    batch_size: int = 0
    """Before they were dropped."""


def dropped_in(reports: Sequence[PassReport]) -> tuple[tuple[int, int], ...]:
    """Each dropped sample's batch and row, rank by rank. Several replays of one pass count once."""
    rows = {row for report in reports for row in report.notes_of(LeftOut).rows}
    return tuple((row.microbatch, row.number) for row in sorted(rows))


class _Charge(NamedTuple):
    step: int
    samples: int


class SampleBudget:
    """Limits the share of samples that are dropped within the policy's window of steps.

    Healthy steps are not counted, so each is taken to be as large as the largest that lost a sample.
    """

    def __init__(self, policy: SamplesPolicy) -> None:
        self._policy = policy
        self._charges = deque[_Charge]()
        self._lost = 0
        self._step_size = 0

    def charge(self, step: int, samples: int, step_size: int) -> Reason | None:
        """Count a step that loses so many samples. Returns why the run must halt, if that spends the budget."""
        window = self._policy.window
        self._step_size = max(self._step_size, step_size)
        self._charges.append(_Charge(step, samples))
        self._lost += samples
        while self._charges[0].step <= step - window:
            self._lost -= self._charges.popleft().samples
        if self._lost <= self._policy.max_share * window * self._step_size:
            return None
        steps = step - self._charges[0].step + 1
        return Reason(
            "too_many_samples",
            f"{self._lost:,} samples were bad in the last {steps} steps, and the policy's `samples.max_share` allows "
            f"dropping only {self._policy.max_share:.4g} of the samples of {window} steps",
        )
