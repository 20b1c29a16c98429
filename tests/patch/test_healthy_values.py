"""A patch changes no value that was finite, and none whose NaN or infinity the code deals with."""

from pathlib import Path

import pytest
import torch
from harness import INF, NAN, Guarded
from torch.testing import assert_close
from user_code import FAULTY, HEALTHY, IMPORTS, git_apply, incident_in, load, value_and_gradient, weights, write_loss

from gradguard.patch import build_patch, empty_means, helpers, suggest

MEAN = "(y * keep).sum() / keep.sum()"
MEANS = f"means = []\nfor keep in (x[1:2] > 0, x > 0, x > 0.15):\n    means.append({MEAN})\n"
PRODUCT = "z = (y - x / x).square() * (x > 0)\n"


def refusal_of(*incidents):
    patch = build_patch(incidents, Path.cwd())
    assert not patch.diff
    return " ".join(reason for _, reason in patch.refused.values())


def helper_from(helper):
    namespace = {"torch": torch}
    exec(helper.definition.format(name="helper", torch="torch"), namespace)
    return namespace["helper"]


@pytest.mark.parametrize(
    "use",
    [
        "torch.stack(means[1:]).nanmean()",
        "(means[1] - 1).square()",
        "torch.where(means[1] > 0, w[0], w[1])",
        "(w[0] if means[1] > 0 else w[1])",
    ],
)
def test_a_line_whose_other_results_are_not_just_summed_gets_advice(use):
    incident = incident_in(write_loss(f"{MEANS}return means[0] + {use}"))
    assert (incident.fidelity, suggest(incident)) == ("convention", None)
    assert "summed" in refusal_of(incident)


def test_a_line_whose_results_are_all_summed_is_patched():
    file = write_loss(f"{MEANS}return sum(means) / 3")
    git_apply(suggest(incident_in(file)).diff)
    by_hand = value_and_gradient(lambda w, x: ((w * x)[x > 0].mean() + (w * x)[x > 0.15].mean()) / 3, FAULTY)
    assert_close(value_and_gradient(load(file).loss, FAULTY), by_hand)


def test_a_mean_that_mattered_on_another_step_gets_advice():
    file = write_loss(f"keep = x[1:2] > 0\nmean = {MEAN}\nreturn mean if x[0, 0] < 1 else (mean - 1).square()")
    repaired, skipped = incident_in(file), incident_in(file, 10 * FAULTY)
    assert build_patch([repaired], Path.cwd()).diff
    assert "another step" in refusal_of(repaired, skipped)


MADE_FINITE = {
    "a mean": (f"keep = x[1:2] > 0\nz = {MEAN}\n", FAULTY),
    "a product with a mask": (PRODUCT, FAULTY),
    "a stable form": ("z = (y - x).softmax(1).log()\n", HEALTHY * 1e5),
}
RELIANCE = {
    "in a branch that did not run": ("if x.dim() == 1:\n    return z.nanmean()\n", ""),
    "through a list": ("kept = []\nkept.append(z)\nif x.dim() == 1:\n    return torch.stack(kept).nan_to_num(1)\n", ""),
    "through a helper": ("if x.dim() == 1:\n    return finite(z)\n", "def finite(v):\n    return v[v == v].mean()\n"),
    "through a lambda": ("if x.dim() == 1:\n    return usable(z)\n", "usable = lambda v: v.isfinite()\n"),
    "by a threshold": ("if x.dim() == 1 and z.sum() < 100:\n    return w.sum()\n", ""),
    "through an attribute": ("x.last = z\n", "def report(x):\n    return x.last.isnan().sum()\n"),
    "in validation": ("", "def validate(w, xs):\n    return torch.stack([loss(w, x) for x in xs]).nanmean()\n"),
}


@pytest.mark.parametrize(("start", "x"), MADE_FINITE.values(), ids=MADE_FINITE)
@pytest.mark.parametrize(("middle", "head"), RELIANCE.values(), ids=RELIANCE)
def test_code_that_did_not_run_may_rely_on_the_nan(start, x, middle, head):
    incident = incident_in(write_loss(f"{start}{middle}return z.sum()", head=IMPORTS + head), x)
    assert suggest(incident) is None
    assert "may rely on" in refusal_of(incident)


@pytest.mark.parametrize(("start", "x"), MADE_FINITE.values(), ids=MADE_FINITE)
def test_so_may_a_file_that_imports_it(start, x):
    incident = incident_in(write_loss(f"{start}return z.sum()"), x)
    Path("evaluate.py").write_text("from model import loss\nimport numpy as np\n\nprint(np.mean([loss(1, 2)]))\n")
    assert build_patch([incident], Path.cwd()).diff
    Path("evaluate.py").write_text("from model import loss\nimport numpy as np\n\nprint(np.nanmean([loss(1, 2)]))\n")
    assert "may rely on" in refusal_of(incident)


def test_keeping_the_best_loss_is_no_reliance():
    head = "def train(w, x, best):\n    if loss(w, x) < best:\n        best = loss(w, x)\n"
    assert suggest(incident_in(write_loss(f"{PRODUCT}return z.sum()", head=IMPORTS + head)))


def test_an_op_that_a_line_has_twice_gets_advice():
    file = write_loss("return torch.where(x > 0, y.sqrt() + y.sqrt().square(), 0).sum()")
    assert "twice" in refusal_of(incident_in(file))


def test_a_test_for_nan_that_makes_the_mask_is_no_reliance():
    file = write_loss("error = (y - x / x).square()\nkeep = ~error.isnan()\nerror = error * keep\nreturn error.sum()")
    git_apply(suggest(incident_in(file)).diff)
    by_hand = value_and_gradient(lambda w, x: (w * x - 1)[x > 0].square().sum(), FAULTY)
    assert_close(value_and_gradient(load(file).loss, FAULTY), by_hand)


@pytest.mark.parametrize("use", ["z.nanmean()", "z[z.isfinite()].mean()"])
def test_a_product_whose_nan_is_discarded_later_keeps_it(use):
    file = write_loss(f"{PRODUCT}return {use}")
    before = load(file).loss
    model = weights()
    outcome = Guarded(model).step(lambda: before(model.w, FAULTY))
    git_apply(suggest(outcome.incident).diff)
    assert_close(value_and_gradient(load(file).loss, FAULTY), (before(model.w, FAULTY).detach(), outcome.gradient))


def test_a_total_that_may_be_a_python_number_is_not_edited_in_place():
    body = (
        "keep = x[1] > 0\ntotal = 0\nfor row in y:\n    total += (row * keep).sum()\ntotal /= keep.sum()\nreturn total"
    )
    assert "Python number" in refusal_of(incident_in(write_loss(body)))


@pytest.mark.parametrize(
    ("total", "count"),
    [
        (torch.tensor([3.0, 0.0]), torch.tensor(0.25)),
        (torch.tensor([3.0, 0.0]), torch.tensor([-2, 7])),
        (torch.tensor([3e4, 7.0]).half(), torch.tensor(70001)),
        (torch.tensor([3.0, 7.0]).half(), torch.tensor(0.3)),
        (torch.tensor(3.0, dtype=torch.float64), 0.1),
        (torch.tensor([3, 4]), torch.tensor(True)),
        (torch.tensor([3.0, -1.0, NAN, INF]), torch.tensor(0)),
        (torch.tensor(3.0), 0),
        (2.5, torch.tensor(4)),
        (1, 3),
    ],
)
def test_only_zero_over_zero_changes(total, count):
    got = helper_from(empty_means._OVER_A_COUNT)(total, count)
    assert type(got) is type(total / count)
    assert_close(got, total / count, rtol=0, atol=0, equal_nan=True)


def test_python_numbers_behave_as_before():
    assert helper_from(helpers.MASKED_PRODUCT)(2.5, 0) == 0
    assert helper_from(helpers.POWER_FLAT_AT_ZERO)(4.0, 0.5) == 2
    with pytest.raises(ZeroDivisionError):
        helper_from(empty_means._OVER_A_COUNT)(0, 0)


def test_a_scalar_operand_keeps_its_digits():
    total = torch.tensor([3e4, 7.0], dtype=torch.float16, requires_grad=True)
    count = torch.tensor(70001)  # beyond float16, to which it would be cast once broadcast
    assert_close(helper_from(helpers.WHERE_FINITE)(torch.div, total, count), total / count, rtol=0, atol=0)
    assert_close(helper_from(helpers.POWER_FLAT_AT_ZERO)(0.3, HEALTHY), 0.3**HEALTHY, rtol=1e-15, atol=0)


def test_softplus_keeps_the_digits_of_float64():
    x = torch.linspace(15, 45, 31, dtype=torch.float64)
    assert_close(helper_from(helpers.SOFTPLUS)(x), (1 + x.exp()).log(), rtol=1e-15, atol=0)
