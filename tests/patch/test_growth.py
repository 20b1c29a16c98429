"""The work of a suggestion or a patch grows no faster than the faulty code. It is counted in lines of Python run."""

import gc
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from torch.testing import assert_close
from user_code import FAULTY, central_differences, git_apply, incident_in, load, value_and_gradient, write_loss

from gradguard.patch import build_patch, suggest

FAULTS = {
    "one line": "t = t + torch.where(y != 0, 1 / y, 1).sum()",
    "one variable": "a = y.log()\nb = torch.where(x > 0, a, 0)\nt = t + b.sum()",
    "new variables": "a{0} = y.log()\nt = t + torch.where(x > 0, a{0}, 0).sum()",
    "named operands": "t = t + (y * 2).sqrt()[x > 0].sum()\nt = t + {0}",
    "helpers": "t = t + (w / x)[x > 0].sum()",
    "immaterial": "a = (y * y).sum(-1)\nt = t + a.sqrt().sum()",
}


def repeated(fault, times):
    return incident_in(write_loss("\n".join(["t = 0", *(fault.format(index) for index in range(times)), "return t"])))


def lines_run(function):
    count, before = 0, sys.gettrace()
    gc.collect()  # or finalizers that other tests have left would be counted

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("fault", FAULTS)
def test_twice_the_faulty_lines_add_twice_the_work(fault):
    suggestions, patches = [], []
    for times in (8, 16, 32):
        incident = repeated(FAULTS[fault], times)
        one_each = [replace(incident, culprits=(each,)) for each in incident.culprits]
        assert len(one_each) == times
        assert build_patch(one_each, Path.cwd()).diff.decode() == suggest(incident).diff
        suggestions.append(lines_run(partial(suggest, incident)))
        patches.append(lines_run(partial(build_patch, one_each, Path.cwd())))
    for small, medium, large in (suggestions, patches):
        assert large - medium < 2.03 * (medium - small)
    expected = central_differences(load("model.py").loss, FAULTY)
    git_apply(suggest(incident).diff)
    assert_close(value_and_gradient(load("model.py").loss, FAULTY)[1], expected, rtol=1e-5, atol=1e-5)


def test_a_value_that_is_read_twice_on_each_line_is_not_followed_along_every_path():
    def work(times):
        body = "a = y.sqrt()\n" + "a = (a + a) / 2\n" * times + "return torch.where(x > 0, a, 0).sum()"
        incident = incident_in(write_loss(body))
        assert suggest(incident).diff
        return lines_run(partial(suggest, incident))

    assert work(16) < 2 * work(8)


def test_one_rewrite_that_cannot_be_written_leaves_the_others_in_the_patch():
    files = [write_loss("return y.sqrt()[x > 0].sum()", f"{name}.py") for name in "abcde"]
    write_loss("torch = 1\nreturn y.sqrt()[x > 0].sum()", files[3])
    incidents = [incident_in(file) for file in files]
    patch = build_patch(incidents, Path.cwd())
    assert list(patch.refused) == [incidents[3].place]
    git_apply(patch.diff)
    finite = [bool(value_and_gradient(load(file).loss, FAULTY)[1].isfinite().all()) for file in files]
    assert finite == [True, True, True, False, True]
