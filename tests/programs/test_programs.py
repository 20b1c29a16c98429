"""Each step of a random program is the unguarded one where that is finite. Otherwise it is skipped, or it is right.

To run one program again: `pytest tests/programs --program SEED`.
"""

import gc
import traceback
import warnings
from collections import Counter

import pytest

from programs.loops import run_guarded, without_reports
from programs.oracle import ACCEPTED, Oracle, Violation
from programs.program import LOOPS, Program

CHUNK, SWEEP = 160, 20_000
FEWEST_REPAIRS = {"discarded": 25, "planted": 4, "wider": 15, "immaterial": 5, "empty": 3, "samples": 5, "dropped": 4}
"""In the first chunk, by rule. About half of what is usual."""


def pytest_generate_tests(metafunc):
    seed = metafunc.config.getoption("--program")
    if seed is not None:
        chunks = [range(seed, seed + 1)]
    else:
        count = SWEEP if metafunc.config.getoption("--sweep") else CHUNK
        chunks = [range(start, start + CHUNK) for start in range(0, count, CHUNK)]
    metafunc.parametrize("seeds", chunks, ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}")


@pytest.fixture(autouse=True)
def quick():
    gc.freeze()  # a full collection would walk all of torch and Lightning
    with without_reports():
        yield
    gc.unfreeze()


def failure_of(program, seen):
    """Runs a program, and counts its faulty steps in `seen`. Returns what went wrong, if anything did."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            records = run_guarded(program)
        except Exception:
            return f"the guarded run raised: {traceback.format_exc()}"
    for warning in caught:
        if "GradGuard could not" in str(warning.message):
            return f"the guard failed inside: {warning.message}"

    oracle = Oracle(program)
    for step, record in enumerate(records):
        try:
            is_faulty = oracle.judge(step, record)
        except Violation as violation:
            said = " ".join([record.action, *sorted(record.fidelities), *sorted(record.rules)])
            return f"step {step}: {violation}\n  the guard said: {said}: {record.reason}"
        if is_faulty and program.preset in ACCEPTED:
            seen["faulty"] += 1
            if record.action == "repaired":
                seen.update(["repaired", program.loop, *record.rules])
    return None


def test_each_step_is_unchanged_skipped_or_right(seeds):
    seen = Counter()
    failures = {}
    for seed in seeds:
        program = Program(seed)
        if failure := failure_of(program, seen):
            failures[seed] = f"{program}\n  {failure}"
    if failures:
        heading = f"Programs {list(failures)} fail. Run one with `pytest tests/programs --program SEED`."
        pytest.fail("\n\n".join([heading, *list(failures.values())[:5]]), pytrace=False)

    # A guard that skipped everything would have passed so far.
    if len(seeds) == CHUNK:
        assert seen["faulty"] >= CHUNK, seen
        assert seen["repaired"] >= 0.35 * seen["faulty"], seen
    if seeds == range(CHUNK):
        assert all(seen[rule] >= fewest for rule, fewest in FEWEST_REPAIRS.items()), seen
        assert all(seen[loop] > 0 for loop in LOOPS), seen
