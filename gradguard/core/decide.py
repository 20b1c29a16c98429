"""Which action a step gets. Both functions are pure, and `tests/core/test_decide.py` has their tables."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from gradguard.checks.check import Problem
from gradguard.policy import Policy
from gradguard.records.incident import LOSS, WEIGHTS, Action, module_of


@dataclass(frozen=True)
class Budgets:
    """What the run has left to spend. The same on every rank."""

    has_skips_left: bool = True
    has_rollbacks_left: bool = True
    has_a_snapshot: bool = True
    took_bad_gradients: bool = False
    """Whether some module's policy has had the run step by non-finite gradients, so that bad weights are no news."""

    @property
    def can_roll_back(self) -> bool:
        return self.has_a_snapshot and self.has_rollbacks_left


def decide(policy: Policy, budgets: Budgets, problem: Problem) -> Action:
    """The first of the policy's actions that applies: repair, skip, roll back, observe. With none, the run halts."""
    if problem.result.repair is not None:
        return "halted" if problem.result.is_over_budget else "repaired"

    policy = policy.for_module(module_of(problem.result.culprits))
    actions = policy.actions
    can_be_taken = not problem.result.is_lost
    observes = "observe" in actions and can_be_taken
    # A spent budget gives way only to `observe`. Otherwise the action stands, and carrying it out ends the run.
    skips = "skip" in actions and (budgets.has_skips_left or not observes)
    rolls_back = "rollback" in actions and (budgets.can_roll_back or not observes)

    if problem.damage and rolls_back:
        return "rolled_back"
    if WEIGHTS in problem.damage and not _goes_on_with_bad_weights(actions, budgets, problem):
        return "halted"
    if can_be_taken and _gains_nothing_by_a_skip(policy, problem):
        return "observed"
    if skips or ("observe" in actions and not can_be_taken):
        return "skipped"
    if rolls_back:
        return "rolled_back"
    return "observed" if observes else "halted"


def _goes_on_with_bad_weights(actions: tuple[str, ...], budgets: Budgets, problem: Problem) -> bool:
    return "observe" in actions or (budgets.took_bad_gradients and not problem.own_symptoms)


def _gains_nothing_by_a_skip(policy: Policy, problem: Problem) -> bool:
    """Whether only the loss is bad, which moves no weight, or only earlier damage, which no skip undoes."""
    if problem.own_symptoms == (LOSS,):
        return policy.nonfinite_loss == "observe"
    return not problem.own_symptoms and "skip" in policy.actions


class Sequel(Enum):
    """What follows the skip that spends the budget."""

    OBSERVE_FROM_NOW_ON = auto()
    RENEW_THE_BUDGET = auto()
    ROLL_BACK = auto()
    HALT = auto()


def decide_sequel(policy: Policy, budgets: Budgets, went_on_input: bool) -> Sequel:
    """What follows the skip that spends the budget, under the policy for its module.

    `went_on_input` says that bad input caused most of the skips. Older weights cure nothing then, so the budget is
    renewed in place of a rollback.
    """
    rolls_back = "rollback" in policy.actions
    if "observe" in policy.actions and not (rolls_back and budgets.can_roll_back):
        return Sequel.OBSERVE_FROM_NOW_ON
    if not rolls_back:
        return Sequel.HALT
    if not went_on_input:
        return Sequel.ROLL_BACK
    return Sequel.RENEW_THE_BUDGET if budgets.has_rollbacks_left else Sequel.HALT
