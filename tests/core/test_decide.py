"""Which action a step gets, for each policy, state of the budgets and kind of problem."""

import pytest

from gradguard import Culprit, Policy
from gradguard.checks.check import Problem
from gradguard.core.decide import Budgets, Sequel, decide, decide_sequel
from gradguard.repair.plan import NOTHING
from gradguard.repair.result import RepairResult

PROBLEMS = {
    "gradients": (("gradients",), False),
    "loss alone": (("loss",), False),
    "spike": (("spike",), False),
    "gradients that replays have lost": (("gradients",), True),
    "optimizer state": (("optimizer state",), False),
    "weights": (("weights",), False),
    "weights and loss": (("weights", "loss"), False),
}
ACTIONS = {"s": "skipped", "o": "observed", "b": "rolled_back", "h": "halted"}

# A letter for each of the problems, in their order.
TABLE = [
    ("repair skip", "", "sossohh"),
    ("repair skip", "no_skips", "sossohh"),
    ("repair skip", "strict_loss", "ssssohh"),
    ("repair skip", "took_bad_gradients", "sossooh"),
    ("repair", "", "hohhhhh"),
    ("repair", "strict_loss", "hhhhhhh"),
    ("observe", "", "ooosooo"),
    ("skip observe", "", "sossooo"),
    ("skip observe", "no_skips", "ooosooo"),
    ("skip rollback", "", "sossbbb"),
    ("skip rollback", "no_rollbacks", "sossbbb"),
    ("rollback", "", "bobbbbb"),
    ("rollback observe", "", "bobsbbb"),
    ("rollback observe", "no_rollbacks", "ooosooo"),
    ("skip rollback observe", "no_skips", "bobsbbb"),
    ("skip rollback observe", "no_skips no_rollbacks", "ooosooo"),
]


def budgets_in(state):
    return Budgets(
        has_skips_left="no_skips" not in state,
        has_rollbacks_left="no_rollbacks" not in state,
        has_a_snapshot="no_snapshot" not in state,
        took_bad_gradients="took_bad_gradients" in state,
    )


def action_for(actions, state, symptoms, is_lost):
    policy = Policy(actions=actions.split(), nonfinite_loss="skip" if "strict_loss" in state else "observe")
    return decide(policy, budgets_in(state), Problem(symptoms, RepairResult(is_lost=is_lost)))


@pytest.mark.parametrize(("actions", "state", "letters"), TABLE)
def test_the_action_for_each_problem(actions, state, letters):
    found = {name: action_for(actions, state, *problem) for name, problem in PROBLEMS.items()}
    assert found == {name: ACTIONS[letter] for name, letter in zip(PROBLEMS, letters, strict=True)}


@pytest.mark.parametrize(("is_over_budget", "action"), [(False, "repaired"), (True, "halted")])
def test_a_repair_is_taken_unless_it_loses_too_much(is_over_budget, action):
    problem = Problem(("loss",), RepairResult(repair=NOTHING, is_over_budget=is_over_budget))
    assert decide(Policy(), Budgets(), problem) == action


@pytest.mark.parametrize(("module", "action"), [("head.linear", "observed"), ("body", "skipped")])
def test_the_first_op_to_fail_chooses_the_policy(module, action):
    culprits = Culprit("input"), Culprit("forward", module=module), Culprit("forward", module="head")
    problem = Problem(("gradients",), RepairResult(culprits=culprits))
    assert decide(Policy(modules={"head": {"actions": ["observe"]}}), Budgets(), problem) == action


@pytest.mark.parametrize(
    ("actions", "state", "after_faults", "after_bad_input"),
    [
        ("skip", "", Sequel.HALT, Sequel.HALT),
        ("skip observe", "", Sequel.OBSERVE_FROM_NOW_ON, Sequel.OBSERVE_FROM_NOW_ON),
        ("skip rollback", "", Sequel.ROLL_BACK, Sequel.RENEW_THE_BUDGET),
        ("skip rollback", "no_snapshot", Sequel.ROLL_BACK, Sequel.RENEW_THE_BUDGET),
        ("skip rollback", "no_rollbacks", Sequel.ROLL_BACK, Sequel.HALT),
        ("skip rollback observe", "", Sequel.ROLL_BACK, Sequel.RENEW_THE_BUDGET),
        ("skip rollback observe", "no_snapshot", Sequel.OBSERVE_FROM_NOW_ON, Sequel.OBSERVE_FROM_NOW_ON),
        ("skip rollback observe", "no_rollbacks", Sequel.OBSERVE_FROM_NOW_ON, Sequel.OBSERVE_FROM_NOW_ON),
    ],
)
def test_what_follows_the_last_skip(actions, state, after_faults, after_bad_input):
    policy = Policy(actions=actions.split())
    found = [decide_sequel(policy, budgets_in(state), went_on_input) for went_on_input in (False, True)]
    assert found == [after_faults, after_bad_input]
