"""What follows when there is no repair: skip, observe, roll back or halt."""

from __future__ import annotations

import warnings
from collections import deque
from dataclasses import replace

from torch.optim import Optimizer

from gradguard.diagnosis.causes import cause_of
from gradguard.engine.history import History
from gradguard.engine.trend import Trend
from gradguard.incident import DAMAGE, GRADIENTS, LOSS, WEIGHTS, Action, Cause, GuardWarning, Incident
from gradguard.policy import Policy, SkipPolicy
from gradguard.state.rates import LR_FACTOR, set_factor
from gradguard.state.rollback import Rollback

_STEPS_BETWEEN_AUDITS = 100
_ENOUGH_OBSERVED = 12
_MOST_IN_A_ROW = 4


class SkipBudget:
    def __init__(self, policy: SkipPolicy) -> None:
        self._policy, self._in_a_row, self._recent = policy, 0, deque[bool](maxlen=policy.window)
        self.causes = deque[Cause](maxlen=max(policy.window, policy.max_consecutive))
        """Of the latest skips."""

    def count(self, is_bad: bool) -> None:
        self._recent.append(is_bad)
        self._in_a_row = self._in_a_row + 1 if is_bad else 0

    @property
    def broken_limit(self) -> str | None:
        if self._in_a_row >= self._policy.max_consecutive:
            return f"{self._in_a_row} steps in a row were skipped"
        if sum(self._recent) / self._policy.window > self._policy.max_share:
            return f"{sum(self._recent)} of the last {len(self._recent)} steps were skipped"
        return None

    @property
    def went_on_input(self) -> bool:
        """Whether bad input caused most of the skips that broke the limit."""
        count = self._in_a_row if self._in_a_row >= self._policy.max_consecutive else sum(self._recent)
        return 2 * list(self.causes)[-count:].count("input") > count


class Decider:
    """Gives a bad step the first of the policy's actions that applies. It knows only what all ranks know."""

    def __init__(self, policy: Policy, history: History, trend: Trend) -> None:
        self._history, self._trend, self._has_warned = history, trend, False
        self._policy, self.budget, self.rollback = policy, SkipBudget(policy.skip), Rollback(policy.rollback)
        actions = sum((each.actions or () for each in policy.modules.values()), policy.actions)
        self._keeps_snapshots = "rollback" in actions
        self._audit_at, self._took_bad_gradients = 0, False
        self._reported: set[str] = set()
        self._spoiled_buffers_at = deque[int](maxlen=_MOST_IN_A_ROW + 1)
        self.next_look = 0
        """No earlier step wants an audit."""

    def wants_audit(self, number: int) -> bool:
        """Whether this step should scan the weights and the optimizer state."""
        if number < self._audit_at and not (self.wants_snapshot(number) and not self._reported):
            return False
        # The second step too: an optimizer that cannot work with its weights ruins them in its first update.
        self._audit_at = number + (_STEPS_BETWEEN_AUDITS if self._audit_at else 1)
        self.next_look = 0 if self._keeps_snapshots else self._audit_at
        return True

    def wants_snapshot(self, number: int) -> bool:
        return self._keeps_snapshots and self.rollback.is_due(number)

    def allows_a_repair_of_buffers(self, number: int) -> bool:
        """Not on step after step: the fault is then in the passes that are kept, and the buffers would never move."""
        self._spoiled_buffers_at.append(number)
        return len(self._spoiled_buffers_at) <= _MOST_IN_A_ROW or number - self._spoiled_buffers_at[0] > _MOST_IN_A_ROW

    def lr_factor_of(self, optimizer: Optimizer) -> float:
        return optimizer.param_groups[0].get(LR_FACTOR, self._history.lr_factor)

    def action_for(self, incident: Incident, can_be_taken: bool = True) -> Action:
        policy = self._policy_for(incident)
        actions = [each for each in policy.actions if can_be_taken or each != "observe"]
        own = tuple(each for each in incident.symptoms if each not in DAMAGE)
        observes, skips = "observe" in actions, "skip" in actions
        rolls_back = "rollback" in actions and not (observes and not self.rollback.is_possible)
        if own != incident.symptoms and rolls_back:
            return "rolled_back"
        if WEIGHTS in incident.symptoms and not ("observe" in policy.actions or (self._took_bad_gradients and not own)):
            return "halted"
        if can_be_taken and ((own == (LOSS,) and policy.nonfinite_loss == "observe") or (skips and not own)):
            return "observed"  # a skip undoes no earlier damage
        if skips and not (observes and self.budget.broken_limit):
            return "skipped"
        if not can_be_taken and "observe" in policy.actions:
            return "skipped"
        return "rolled_back" if rolls_back else "observed" if observes else "halted"

    def incident_for(self, number: int, damage: tuple[str, ...]) -> Incident | None:
        """None if there is no damage, or none that has not been observed before."""
        if self._reported.issuperset(damage):
            return None
        overflow = "a huge but finite gradient can overflow it, and the parameters that it belongs to stop learning"
        reason = "an earlier step left them so" if WEIGHTS in damage else overflow
        incident = Incident(number, "observed", symptoms=damage, reason=reason)
        if (action := self.action_for(incident)) == "observed":
            self._reported.update(damage)
        return replace(incident, action=action, cause=cause_of(incident))

    def settle(self, incident: Incident | None, optimizers: list[Optimizer]) -> tuple[Incident | None, Incident | None]:
        """Count a finished step. Returns its incident as carried out, and any second one that follows from it."""
        if incident is None or incident.action == "repaired":
            self.budget.count(False)
            return incident, None
        if incident.action != "skipped":
            if incident.action == "observed":  # a step taken for want of a budget keeps it spent
                self.budget.count(incident.symptoms != (LOSS,) and bool(self.budget.broken_limit))
                self._took_bad_gradients |= GRADIENTS in incident.symptoms  # as one module's policy may ask
                self._warn_if_most_are_observed(incident)
            return self.carried_out(incident, optimizers), None
        self.budget.count(True)
        self.budget.causes.append(incident.cause)
        if (limit := self.budget.broken_limit) is None:
            return incident, None
        actions = self._policy_for(incident).actions
        if "observe" in actions and not ("rollback" in actions and self.rollback.is_possible):
            return incident, None
        went_on_input, self.budget = self.budget.went_on_input, SkipBudget(self._policy.skip)
        reason = f"{limit}; on the last, {incident.reason}"
        sequel = replace(incident, action="halted", reason=reason, replays=0, reproducer=None)
        if "rollback" in actions and not went_on_input:
            sequel = replace(sequel, action="rolled_back")
        elif "rollback" in actions:  # older weights cure nothing
            if self.rollback.count < self._policy.rollback.max_rollbacks:
                self.rollback.count += 1
                return replace(incident, reason=reason, renewed_budget=True), None
            sequel = replace(sequel, reason=f"{reason}; {self._used_up}")
        return incident, self.carried_out(sequel, optimizers)

    def carried_out(self, incident: Incident, optimizers: list[Optimizer]) -> Incident:
        """Rolls back, if that is its action. A halt must leave good weights too, where there is a snapshot."""
        if incident.action == "rolled_back" and not self.rollback.is_empty:
            return self._rolled_back(incident, optimizers)
        if incident.action == "rolled_back":
            incident = replace(
                incident, action="halted", reason=f"{incident.reason}; there is no snapshot to go back to"
            )
        are_bad = not set(DAMAGE).isdisjoint(incident.symptoms) or incident.cause == "divergence"
        return replace(incident, left_bad_weights=incident.action == "halted" and are_bad)

    def _rolled_back(self, incident: Incident, optimizers: list[Optimizer]) -> Incident:
        goes_on = self.rollback.is_possible
        lowering = self._policy.rollback.lr_factor if goes_on else 1.0
        factor = lowering * min(map(self.lr_factor_of, optimizers), default=1.0)
        restored = self.rollback.restore(incident.step, incident.onset)
        self.budget, self._history.lr_factor = SkipBudget(self._policy.skip), factor
        self._trend.forget_from(restored)
        for optimizer in optimizers if factor != 1 else ():
            set_factor(optimizer, factor)
        reason = f"{incident.reason}; the state from before step {restored} is restored"
        is_too_late = incident.onset is not None and restored > incident.onset
        if is_too_late:
            reason += " (no snapshot is from before the onset)"
        if not goes_on:
            return replace(
                incident, action="halted", reason=f"{reason}, but {self._used_up}", left_bad_weights=is_too_late
            )
        if lowering != 1:
            reason += f", and updates now use {factor:.3g} times the scheduled rate"
        return replace(incident, reason=reason)

    @property
    def _used_up(self) -> str:
        return f"all {self._policy.rollback.max_rollbacks} rollbacks are used up"

    def _warn_if_most_are_observed(self, incident: Incident) -> None:
        """Each site is printed only once, which is easy to miss."""
        totals = self._history.counts.totals
        observed, steps = totals["observed"] + 1, totals.total() + 1
        if observed >= _ENOUGH_OBSERVED and 2 * observed > steps and not self._has_warned:
            self._has_warned = True
            message = (
                f"GradGuard: {observed} of {steps} steps so far were only observed, the latest for {incident.place}. "
                "They were taken as they were, so the model may be learning little or nothing."
            )
            warnings.warn(message, GuardWarning, stacklevel=1)

    def _policy_for(self, incident: Incident) -> Policy:
        return self._policy.for_module(next((each.module for each in incident.culprits if each.phase != "input"), None))
