"""Carry out what was decided for a finished step, and keep the budgets that later decisions read."""

from __future__ import annotations

import warnings
from collections import deque
from dataclasses import replace

from torch.optim import Optimizer

from gradguard.core.decide import Budgets, Sequel, decide_sequel
from gradguard.core.history import History
from gradguard.core.rollbacks import Rollbacks
from gradguard.policy import Policy, SkipPolicy
from gradguard.records.causes.bad_input import BadInput
from gradguard.records.causes.divergence import Divergence
from gradguard.records.errors import GuardWarning
from gradguard.records.incident import DAMAGE, GRADIENTS, LOSS, CauseName, Incident, module_of
from gradguard.records.reasons import Reason

_ENOUGH_OBSERVED = 12
_NO_SNAPSHOT = Reason("no_snapshot", "there is no snapshot to go back to")


class SkipBudget:
    """Counts skips against the policy's two limits: so many in a row, and such a share of recent steps."""

    def __init__(self, policy: SkipPolicy) -> None:
        self._policy = policy
        self._in_a_row = 0
        self._recent = deque[bool](maxlen=policy.window)
        self.causes = deque[CauseName](maxlen=max(policy.window, policy.max_consecutive))
        """Of the latest skips."""

    def count(self, was_skipped: bool) -> None:
        self._recent.append(was_skipped)
        self._in_a_row = self._in_a_row + 1 if was_skipped else 0

    @property
    def broken_limit(self) -> Reason | None:
        if self._in_a_row >= self._policy.max_consecutive:
            return Reason("skips_in_a_row", f"{self._in_a_row} steps in a row were skipped")
        if sum(self._recent) / self._policy.window > self._policy.max_share:
            return Reason("share_of_skips", f"{sum(self._recent)} of the last {len(self._recent)} steps were skipped")
        return None

    @property
    def went_on_input(self) -> bool:
        """Whether bad input caused most of the skips that broke the limit."""
        count = self._in_a_row if self._in_a_row >= self._policy.max_consecutive else sum(self._recent)
        return 2 * list(self.causes)[-count:].count(BadInput.name) > count


class Recovery:
    """It knows only what all ranks know."""

    def __init__(self, policy: Policy, history: History, rollbacks: Rollbacks) -> None:
        self._policy = policy
        self._history = history
        self._rollbacks = rollbacks
        self.skips = SkipBudget(policy.skip)
        self._took_bad_gradients = False
        self._has_warned = False

    @property
    def budgets(self) -> Budgets:
        return Budgets(
            has_skips_left=self.skips.broken_limit is None,
            has_rollbacks_left=self._rollbacks.has_some_left,
            has_a_snapshot=not self._rollbacks.is_empty,
            took_bad_gradients=self._took_bad_gradients,
        )

    def settle(self, incident: Incident | None, optimizers: list[Optimizer]) -> tuple[Incident | None, Incident | None]:
        """Count a finished step. Returns its incident as carried out, and any second one that follows from it."""
        if incident is None or incident.action == "repaired":
            self.skips.count(was_skipped=False)
            return incident, None
        if incident.action == "skipped":
            return self._settle_skip(incident, optimizers)
        if incident.action == "observed":
            self._count_observed(incident)
        return self.carried_out(incident, optimizers), None

    def carried_out(self, incident: Incident, optimizers: list[Optimizer]) -> Incident:
        """Roll back, if that is its action. After a halt, the incident says whether the weights are still good."""
        if incident.action == "rolled_back":
            if not self._rollbacks.is_empty:
                self.skips = SkipBudget(self._policy.skip)
                return self._rollbacks.roll_back(incident, optimizers)
            incident = replace(incident, action="halted").with_reason(_NO_SNAPSHOT)
        has_bad_weights = not set(DAMAGE).isdisjoint(incident.symptoms) or incident.cause == Divergence.name
        return replace(incident, left_bad_weights=incident.action == "halted" and has_bad_weights)

    def _settle_skip(self, skip: Incident, optimizers: list[Optimizer]) -> tuple[Incident, Incident | None]:
        self.skips.count(was_skipped=True)
        self.skips.causes.append(skip.cause)
        limit = self.skips.broken_limit
        if limit is None:
            return skip, None
        policy = self._policy.for_module(module_of(skip.culprits))
        sequel = decide_sequel(policy, self.budgets, self.skips.went_on_input)
        if sequel is Sequel.OBSERVE_FROM_NOW_ON:
            return skip, None

        self.skips = SkipBudget(self._policy.skip)
        reason = f"{limit.text}; on the last, {skip.reason}"
        last = replace(skip, reason=reason, reason_codes=(limit.code, *skip.reason_codes))
        if sequel is Sequel.RENEW_THE_BUDGET:
            self._rollbacks.spend_one()
            return replace(last, renewed_budget=True), None
        if sequel is Sequel.HALT and "rollback" in policy.actions:
            last = last.with_reason(self._rollbacks.used_up)
        last = replace(last, action="halted" if sequel is Sequel.HALT else "rolled_back", replays=0, reproducer=None)
        return skip, self.carried_out(last, optimizers)

    def _count_observed(self, incident: Incident) -> None:
        # A step that was taken for want of a budget keeps it spent.
        self.skips.count(was_skipped=incident.symptoms != (LOSS,) and self.skips.broken_limit is not None)
        self._took_bad_gradients |= GRADIENTS in incident.symptoms  # as one module's policy may ask

        # Each site is printed only once, which is easy to miss.
        totals = self._history.counts.totals
        observed = totals["observed"] + 1
        steps = totals.total() + 1
        if observed >= _ENOUGH_OBSERVED and 2 * observed > steps and not self._has_warned:
            self._has_warned = True
            message = (
                f"GradGuard: {observed} of {steps} steps so far were only observed, the latest for {incident.place}. "
                "They were taken as they were, so the model may be learning little or nothing."
            )
            warnings.warn(message, GuardWarning, stacklevel=1)
