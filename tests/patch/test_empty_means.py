"""A patched mean is the same on healthy data, and over nothing leaves the rest of the loss."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from user_code import HEALTHY, git_apply, incident_in, load, value_and_gradient, write_loss

from gradguard.patch import build_patch, suggest

NONE_KEPT = HEALTHY / 10
HEAD = "keep, labels = x > 0.25, (x[:, 0] > 0.35).long()\n"
TAIL = "\nreturn y.square().sum() + mean + (y * keep).sum() / keep.sum()"


@pytest.mark.parametrize(
    "body",
    [
        "mean = (y * keep).sum() / len(keep.nonzero())",
        "mean = torch.div((y * keep).sum(1), keep.double().sum(1)).sum()",
        "mean = (y * keep).sum()\nmean /= keep.sum()",
        "mean = y[keep].mean()",
        "mean = F.huber_loss(y[keep], x[keep], delta=0.1)",
        "mean = F.cross_entropy(y, labels, ignore_index=0)",
        "mean = F.nll_loss(y, labels, weight=x.new_tensor([0, 2, 1]))",
    ],
)
def test_the_patch_counts_it_as_zero(body):
    file = write_loss(HEAD + body + TAIL)
    before = load(file).loss
    git_apply(suggest(incident_in(file, NONE_KEPT)).diff)
    after = load(file).loss
    assert_close(value_and_gradient(after, HEALTHY), value_and_gradient(before, HEALTHY), rtol=0, atol=0)
    rest = value_and_gradient(lambda w, x: torch.square(w * x).sum(), NONE_KEPT)
    assert_close(value_and_gradient(after, NONE_KEPT), rest)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("mean = ((y * keep).sum() / keep.sum() - w[0]).square()", "value matters"),
        ("mean = (y * keep).sum() * keep.sum().reciprocal()", "this spelling"),
        ("def over(v):\n    return (v * keep).sum() / keep.sum()\nmean = over(y) + over(-y)", "several callers"),
    ],
)
def test_no_patch_is_guessed(body, why):
    policy = {"repair": {"accept": ["exact", "convention", "approximate"]}}
    incident = incident_in(write_loss(HEAD + body + TAIL), NONE_KEPT, policy)
    assert incident.action == "repaired"
    assert why in str(build_patch([incident], Path.cwd()).refused)
