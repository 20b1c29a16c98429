"""A patch never turns a non-finite gradient into a finite, wrong one."""

import linecache
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import Guarded, Weights
from torch.testing import assert_close
from user_code import git_apply, load, write_loss

from gradguard.diagnosis.culprits import MAX_CULPRITS
from gradguard.patch import build_patch


def incidents_in(file, *batches):
    linecache.clearcache()
    model, loss = Weights([1.0, 1.0]), load(file).loss
    guarded = Guarded(model)
    return [guarded.step(lambda x=x: loss(model.w, x)).incident for x in batches]


def gradient(loss, x):
    w = torch.ones(2, dtype=x.dtype, requires_grad=True)
    return torch.autograd.grad(loss(w, x), w)[0].float()


def patch_for(*incidents):
    return build_patch(incidents, Path.cwd())


def logits_and_labels(logit, label):
    return torch.tensor([[0.5, logit], [1.0, label]])


@pytest.mark.parametrize("logs_both", [True, False])
def test_a_saturated_sample_that_the_mask_keeps_still_fails(logs_both):
    file = write_loss("p, t = y[0].sigmoid(), x[1]\nreturn -(t * p.log() + (1 - t) * (1 - p).log()).sum()")
    right, wrong = logits_and_labels(20, 1), logits_and_labels(20, 0)
    git_apply(patch_for(*incidents_in(file, *[right, wrong][: 1 + logs_both])).diff)
    expected = gradient(lambda w, x: F.binary_cross_entropy_with_logits(w * x[0], x[1], reduction="sum"), right)
    assert_close(gradient(load(file).loss, right), expected)
    assert not gradient(load(file).loss, wrong).isfinite().all()


@pytest.mark.parametrize(("logit", "action"), [(20, "repaired"), (200, "skipped")])
def test_a_site_that_mattered_on_another_step_gets_advice(logit, action):
    file = write_loss("z = (1 - y[0].sigmoid()).log()\nreturn -z[x[1] == 0].sum()")
    discarded = incidents_in(file, torch.tensor([[0.5, 20], [0, 1]]))
    live = incidents_in(file, logits_and_labels(logit, 0))
    assert (live[0].action, bool(patch_for(*discarded).diff)) == (action, True)
    patch = patch_for(*discarded, *live)
    assert (patch.diff, list(patch.refused)) == (b"", [live[0].place])


ATTACK = """
    moved = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(torch.log(1 + torch.exp(moved @ w)).sum(), moved)
    return torch.log(1 + torch.exp((x + 0.5 * slope.sign()) @ w)).mean()
"""
PSEUDO_LABELS = """
    with torch.no_grad():
        labels = {}.argmax(1)
    return torch.log(1 + torch.exp(y)).gather(1, labels[:, None]).sum()
"""
HIDDEN_FAILURES = {
    "behind a sign": ATTACK,
    "behind an argmax": PSEUDO_LABELS.format("torch.log(1 + torch.exp(1.5 * y))"),
    "behind another failure": "z = torch.log(1 + torch.exp(y))\nreturn torch.log(1 + torch.exp(z)).sum()",
}
LARGE = torch.tensor([[0.5, 0.1], [100.0, 110.0]])


@pytest.mark.parametrize("body", HIDDEN_FAILURES.values(), ids=HIDDEN_FAILURES)
@pytest.mark.parametrize(("scale", "action"), [(1, "repaired"), (10, "skipped")])
def test_a_stable_form_goes_to_every_call_that_fails(body, scale, action):
    file, x = write_loss(body), LARGE * scale
    by_hand = write_loss(body.replace("torch.log(1 + torch.exp(", "F.softplus(("), "by_hand.py")
    (incident,) = incidents_in(file, x)
    assert incident.action == action
    git_apply(patch_for(incident).diff)
    assert_close(gradient(load(file).loss, x), gradient(load(by_hand).loss, x))


@pytest.mark.parametrize(
    "body", [PSEUDO_LABELS.format("(1.5 * y).exp()"), "return (y.exp().log1p() / y.exp().log1p().sum())[1, 0]"]
)
def test_a_failure_that_the_patch_would_leave_means_advice(body):
    (incident,) = incidents_in(write_loss(body), LARGE)
    patch = patch_for(incident)
    assert (incident.action, patch.diff) == ("repaired", b"")
    assert "in float64" in patch.refused[incident.place][1]


def test_a_hidden_failure_that_begins_on_a_later_step_is_reported():
    file = write_loss(PSEUDO_LABELS.format("(-y).exp()"))
    first, second, third = incidents_in(file, LARGE, *[torch.cat([LARGE, -LARGE])] * 2)
    assert (len(first.culprits), len(second.culprits), third) == (1, 2, None)
    assert patch_for(first, second).diff == b""


def test_a_list_of_culprits_that_may_be_cut_short_means_advice():
    (incident,) = incidents_in(write_loss("return y.exp().log1p().sum()"), LARGE)
    assert patch_for(incident).diff
    assert not patch_for(replace(incident, culprits=incident.culprits[:1] * MAX_CULPRITS)).diff
