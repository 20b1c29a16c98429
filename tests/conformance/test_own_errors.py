"""An error in any function of the guard's never reaches the user's code, and leaves a healthy run as it is."""

import inspect
import re
import sys
import traceback
import warnings
import zlib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from tasks import batches

import gradguard
from conformance import huggingface_loop  # noqa: F401
from conformance.loops import LOOPS, Job, Net
from gradguard.loops.plain.listener import this_threads_listener

PACKAGE = str(Path(gradguard.__file__).parent)
CPU = torch.device("cpu")


PLUMBING = ("boundary.py", "monkeypatch.py", "policy/")
"""The boundary itself, the patches that lead to it, and what reads the user's settings before a run begins."""

DOORS = re.compile(
    r"""GradGuard\.(on_\w+|setup|_begin_fit|teardown|_stand_down)
    | _Closure\.(__call__|consume_result) | TrainerGuard\._train.*
    | GuardedOptimizer\.(step|zero_grad|_plain_step|_update|_through_scaler) | _of_the_inner.*
    | .*>\.(end|tell|tapped|watch)
    | (Interceptor|_OpenInterceptor)\..*
    | rerouted\..* | op_of | _op_name | version | inside_func_transform | _TrackedBackward.run
    | MendingPass._guarded | BackwardCall.run | _Stance\..* | .*\.__torch_(function|dispatch)__
    | wrapped_for_this_thread\..* | scripts_rerouted\..* | ThisThread.is_running | inside_backward
    | tap_backward_passes.* | .*\.next_(batch|index) | _tap_scalers\..* | callbacks | requested | resumed_history""",
    re.VERBOSE,
)
"""What the user's code calls, and does nothing but cross or pass the call on."""
CONSTRUCTORS = {"GradGuard.__init__", "GuardedOptimizer.__init__", "protect", "__getattr__"}
"""They refuse bad arguments, before the run begins."""


def may_fail(frame):
    code = frame.f_code
    is_resumable = code.co_flags & inspect.CO_GENERATOR
    is_ours = code.co_filename.startswith(PACKAGE) and not any(each in code.co_filename for each in PLUMBING)
    return is_ours and not is_resumable and not DOORS.fullmatch(code.co_qualname) and not is_in_a_constructor(frame)


def is_in_a_constructor(frame):
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code.co_qualname == "Boundary.cross" or not caller.f_code.co_filename.startswith(PACKAGE):
            return False
        if caller.f_code.co_qualname in CONSTRUCTORS:
            return True
    return False


@contextmanager
def calls_told_to(listener):
    def profile(frame, event, _):
        if event == "call" and may_fail(frame):
            listener(frame)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        this_threads_listener().reset()


def calls_made_by(run):
    calls = Counter()
    with calls_told_to(lambda frame: calls.update([frame.f_code])):
        run()
    return calls


def name_of(point):
    code, number = point
    return f"{Path(code.co_filename).name} {code.co_qualname}, call {number}"


def failing_at(code, number):
    calls = 0

    def count(frame):
        nonlocal calls
        if frame.f_code is code and (calls := calls + 1) == number:
            raise ArithmeticError("on purpose")

    return calls_told_to(count)


@pytest.mark.parametrize("kinds", ["...", ".x.", ".rrrr"], ids=["healthy", "skip", "repair"])
@pytest.mark.parametrize("train", LOOPS.values(), ids=LOOPS)
def test_an_error_in_any_function(train, kinds, sweep):
    def run(guarded=True):
        train(job := Job(Net(dropout=0.3), batches(kinds), CPU, guarded))
        return job.state(), torch.get_rng_state()

    expected, failures = run(guarded=False), []
    run()
    calls = calls_made_by(run).items()
    points = [(code, number) for code, count in calls for number in ({1, count} if sweep else {1})]
    # By a hash of the name, so that one function more or less leaves the choice of the others as it is.
    points.sort(key=lambda point: zlib.crc32(f"{train.__name__} {kinds} {name_of(point)}".encode()))
    for code, number in points[: 150 if sweep else 3]:
        try:
            with warnings.catch_warnings(action="ignore"), failing_at(code, number):
                found = run()
            if set(kinds) == {"."}:
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
        except Exception as error:
            failures.append(f"{name_of((code, number))}: {error!r}"[:150])
    assert not failures, "\n".join(failures)
