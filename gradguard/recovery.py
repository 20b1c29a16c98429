"""What follows when no repair applies: skip, observe, roll back or halt."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from gradguard.detector import DAMAGE, LOSS, WEIGHTS
from gradguard.examination import warn_of
from gradguard.incident import Incident
from gradguard.policy import Policy
from gradguard.rollback import Rollback
from gradguard.step import Step
from gradguard.tally import SkipBudget

Fallback = Literal["skipped", "observed", "rolled_back", "halted"]

_STEPS_BETWEEN_AUDITS = 100
_FALLBACKS: dict[str | None, Fallback] = {
    "skip": "skipped",
    "observe": "observed",
    "rollback": "rolled_back",
    None: "halted",
}


class Recovery:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._budget, self._rollback = SkipBudget(policy.skip), Rollback(policy.rollback)
        self._keeps_snapshots = "rollback" in sum(
            (each.actions or () for each in policy.modules.values()), policy.actions
        )
        self._audit_at = 0
        self._reported: set[str] = set()

    def wants_audit(self, number: int) -> bool:
        """Whether this step should scan the weights and the optimizer state."""
        if number < self._audit_at and not (
            self._keeps_snapshots and self._rollback.is_due(number) and not self._reported
        ):
            return False
        self._audit_at = number + _STEPS_BETWEEN_AUDITS
        return True

    @property
    def lacks_snapshot(self) -> bool:
        return self._keeps_snapshots and self._rollback.is_empty

    def take_snapshot(self, step: Step) -> None:
        """If one is due. Call only after an audit has found no damage."""
        if self._keeps_snapshots and self._rollback.is_due(step.number):
            try:
                self._rollback.take(step)
            except Exception as error:  # such as a host without the memory
                warn_of(f"no snapshot was taken: {error!r}")

    def fallback(self, policy: Policy, symptoms: tuple[str, ...]) -> Fallback:
        own = tuple(each for each in symptoms if each not in DAMAGE)
        if own != symptoms and "rollback" in policy.actions:
            return "rolled_back"
        if own == (LOSS,) and policy.nonfinite_loss == "observe":
            return "observed"
        action = _FALLBACKS[next((each for each in policy.actions if each != "repair"), None)]
        return "observed" if action == "skipped" and not own else action  # a skip undoes no earlier damage

    def incident_for(self, number: int, damage: tuple[str, ...]) -> Incident | None:
        """None if there is no damage, or none that has not been observed before."""
        if self._reported.issuperset(damage):
            return None
        action = self.fallback(self._policy, damage)
        if action == "observed":
            self._reported.update(damage)
        reason = "an earlier step left them so" if WEIGHTS in damage else "a huge but finite gradient can overflow it"
        effect = "" if WEIGHTS in damage else ", and the parameters that it belongs to stop learning"
        return Incident(number, action, symptoms=damage, reason=reason + effect)

    def count_taken_step(self) -> None:
        self._budget.spend(False)

    def settle(
        self, number: int, incident: Incident | None, damage: tuple[str, ...]
    ) -> tuple[Incident | None, Incident | None]:
        """Carry out what a finished step calls for. Returns its incident, and any second one that follows from it."""
        if incident is not None and incident.action == "rolled_back":
            return self._roll_back(incident), None
        limit = self._budget.spend(incident is not None and incident.action == "skipped")
        if limit and incident is not None:
            self._budget = SkipBudget(self._policy.skip)
            sequel = replace(incident, reason=f"{limit}; on the last, {incident.reason}", replays=0, reproducer=None)
            rolls_back = "rollback" in self._policy.actions
            return incident, self._roll_back(sequel) if rolls_back else replace(sequel, action="halted")
        found = self.settle_damage(number, damage) if damage else None
        return (incident, found) if incident else (found, None)

    def settle_damage(self, number: int, damage: tuple[str, ...]) -> Incident | None:
        incident = self.incident_for(number, damage)
        return self._roll_back(incident) if incident and incident.action == "rolled_back" else incident

    def _roll_back(self, incident: Incident) -> Incident:
        if self._rollback.is_empty:
            return replace(incident, action="halted", reason=f"{incident.reason}; there is no snapshot to go back to")
        was_spent = self._rollback.is_spent
        restored = self._rollback.restore(incident.step)  # also before a halt, which must leave good weights
        self._budget = SkipBudget(self._policy.skip)
        reason = f"{incident.reason}; the state from before step {restored} is restored"
        if was_spent:
            limit = self._policy.rollback.max_rollbacks
            return replace(incident, action="halted", reason=f"{reason}, but all {limit} rollbacks are used up")
        return replace(incident, action="rolled_back", reason=reason)
