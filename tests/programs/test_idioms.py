"""The idioms are what they claim to be, with no guard in sight."""

import pytest

from programs.oracle import Oracle, Record, differences, is_finite
from programs.program import Program
from programs.trainee import Trainee


@pytest.fixture(scope="module")
def steps():
    """Each step of some programs, with its oracle and the state to start from."""
    found = []
    for program in map(Program, range(60)):
        trainee = Trainee(program)
        start = Record(trainee.weights(), trainee.state())
        oracle = Oracle(program)
        found += [(oracle, start, *step) for step in zip(oracle.windows, program.spoiled, strict=True)]
    return found


def test_a_step_fails_as_written_just_when_it_is_meant_to(steps):
    for oracle, start, window, spoiled in steps:
        assert is_finite(oracle.answer(start, window).gradients) != any(spoiled), str(oracle.program)


def test_no_fix_changes_a_healthy_step(steps):
    for oracle, start, window, spoiled in steps:
        if not any(spoiled):
            written = oracle.answer(start, window).gradients
            for forms in oracle.fixes(may_approximate=True):
                fixed = oracle.answer(start, window, forms).gradients
                assert not differences(oracle.is_close, fixed, written), str(oracle.program)
