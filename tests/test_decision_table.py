"""Which action a step gets, for each policy, state of the budgets and kind of problem."""

from unittest.mock import Mock

import pytest

from gradguard import Incident, Policy
from gradguard.engine.decision import Decider
from gradguard.engine.history import History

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


def action_for(actions, state, symptoms, is_lost):
    policy = Policy(actions=actions.split(), nonfinite_loss="skip" if "strict_loss" in state else "observe")
    decider = Decider(policy, History(), Mock())
    decider.budget = Mock(broken_limit="no_skips" in state)
    decider.rollback = Mock(is_possible="no_rollbacks" not in state)
    decider._took_bad_gradients = "took_bad_gradients" in state
    return decider.action_for(Incident(0, "skipped", symptoms=symptoms), can_be_taken=not is_lost)


@pytest.mark.parametrize(("actions", "state", "letters"), TABLE)
def test_the_action_for_each_problem(actions, state, letters):
    found = {name: action_for(actions, state, *problem) for name, problem in PROBLEMS.items()}
    assert found == {name: ACTIONS[letter] for name, letter in zip(PROBLEMS, letters, strict=True)}
