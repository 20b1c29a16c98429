"""Each patched function is held against the original on healthy data, and against finite differences on faulty data."""

import itertools
from pathlib import Path

import pytest
import torch
from harness import INF, NAN, Guarded, flat_gradient, plain_gradient
from torch.testing import assert_close
from user_code import (
    FAULTY,
    HEALTHY,
    central_differences,
    git_apply,
    incident_in,
    load,
    value_and_gradient,
    write_loss,
)

from gradguard import TrainingHalted
from gradguard.patch import build_patch, suggest
from gradguard.patch.helpers import AROUND_NAN_ROWS


def patched(body, x=FAULTY):
    """The loss before and after the patch, and the suggestion."""
    file = write_loss(body)
    before = load(file).loss
    assert not value_and_gradient(before, x)[1].isfinite().all(), "the case must be broken to begin with"
    incident = incident_in(file, x)
    fix = suggest(incident)
    assert fix, build_patch([incident], Path.cwd()).refused
    git_apply(fix.diff)
    after = load(file).loss
    assert_close(value_and_gradient(after, HEALTHY), value_and_gradient(before, HEALTHY), rtol=1e-12, atol=1e-12)
    return before, after, fix


def assert_fixed(body, x=FAULTY):
    before, after, fix = patched(body, x)
    value, gradient = value_and_gradient(after, x)
    assert_close(value, value_and_gradient(before, x)[0], rtol=1e-12, atol=1e-12)
    assert_close(gradient, central_differences(before, x), rtol=1e-5, atol=1e-6)
    return fix


OPS = [
    "y.sqrt()",
    "torch.log(y * 2)",
    "(y + y) ** -0.5",
    "torch.acos(1 - y)",
    "y.sin() / y",
    "w / x",
    "w[0].div(x)",
    "1 / y",
    "y ** (w / 2)",
    "torch.exp(w * 900 * (x == 0) + y)",
    "torch.hypot(y, 2 * y)",
    "1 / y.log()",
    "(w * y.rsqrt()).log1p()",
]
SELECTIONS = [
    "return torch.where(x > 0.15, {}, y).sum()",
    "z = {}\nsmall = x < 0.15\nreturn y.where(small, z * w).sum()",
    "z = {}\nreturn z.masked_fill(x.sum(1, keepdim=True) == 0, 2).sum()",
    "z = {}\nreturn z[x[:, 0] > 0].sum()",
    "z = {} + 0\nz[x == 0] = 1\nreturn z.sum()",
]


@pytest.mark.parametrize(("op", "selection"), list(itertools.product(OPS, SELECTIONS)))
def test_an_op_and_its_selection_in_one_function(op, selection):
    assert_fixed(selection.format(op))


@pytest.mark.parametrize(
    "body",
    [
        "return y.log().clamp(min=-5).sum()",
        "return torch.where(x > 0, torch.arccos(1 - y), 0).sum()",
        "return torch.nan_to_num(y * y.log()).sum()",
        "return (y / y.sum(1, keepdim=True)).nansum(0)[0]",
        "return F.mse_loss(y, x / x, reduction='none').nanmean()",
        "return ((x / x) @ w.outer(w))[x[:, 0] > 0].sum()",
        "return ((x / x) @ w)[x[:, 0] > 0].sum()",
        "return F.linear(x / x, w.outer(w), w)[x[:, 0] > 0].sum()",
        "return (y + x.bool().log()).softmax(dim=1)[x[:, 0] > 0, 0].sum()",
        "return (y.masked_fill(x == 0, -torch.inf) / w[0]).logsumexp(0).sum()",
        "alias = z = y + 0\nz.pow_(-0.5)\nreturn alias[x > 0].sum()",
        "alias = z = y + 1\nz /= y\nreturn alias[x > 0].sum()",
        "return (y * y).sum(1).sqrt().sum()",
        "return torch.sqrt(torch.sum((y - y * y) ** 2, dim=(1,), keepdim=True)).sum()",
        "return (y[:, 0] ** 2 + y[:, 1] ** 2).pow(0.5).sum()",
        "return torch.where(x > 0, y.sqrt().log().div(y).sin(), 0).sum()",
        "return torch.where(x > 0.35, 1, torch.where(x > 0.15, y.sqrt(), 0)).sum()",
        "return torch.where(x == 0, 1, torch.where(y < 0.35, y.sqrt(), 0)).sum()",
        "return sum(torch.where(r > 0, (r * 2).sqrt(), 0).sum() for r in y)",
        "z = (\n    y.abs()\n    .sqrt()  # root\n)\nreturn z[x > 0].sum()",
        "z = (\n    (w)  # over / under\n    / (x)  # may be zero\n)\nreturn z[x > 0].sum()",
        "grid = (w[:2] / x[:, :2] / 20 + x[:, :2] / x[:, :2] - 1)[None, None]\n"
        "z = F.grid_sample(w.outer(w)[None, None], grid, align_corners=True)\nreturn z[0, 0, 0, x[:, 0] > 0].sum()",
    ],
)
def test_other_kinds(body):
    assert_fixed(body)
    assert Path("model.py").read_text().count("#") == body.count("#")


@pytest.mark.parametrize(
    "body",
    [
        "z = y.sqrt()\nx = x.T\nreturn torch.where(x.T > 0, z, 0).sum()",
        "keep = x > 0.35\nz = y.sqrt()\nkeep |= x > 0\nreturn torch.where(keep, z, 0).sum()",
        "keep = x > 0.35\nz = y.sqrt()\n_ = keep.logical_or_(x > 0)\nreturn torch.where(keep, z, 0).sum()",
        "z = y.sqrt()\nreturn torch.where(z > 0, z, 0).sum()",
        "z = y.sqrt()\nreturn torch.where(x > 0.35, z, 0).sum() + z[0].sum()",
        "z = y.sqrt()\nread = lambda: z\nz2 = torch.where(x > 0.35, z, 0)\nreturn (z2 + read()[0]).sum()",
        "z = y.sqrt().sum(1)\nreturn torch.where(x[:, 0] > 0, z, 0).sum()",
        "z = y[:3].sqrt().T\nreturn torch.where(x[:3].T > 0.15, z, 0).sum()",
        "z = y[:, 0].sqrt()\nreturn torch.where(x.T > 0.15, z, 0).sum()",
        "masks = [x > 0.35, x > 0]\nz = y.sqrt()\nreturn torch.where(masks.pop(), z, 0).sum()",
        "stack = [y * 3, y]\nreturn stack.pop().sqrt()[x > 0].sum()",
        "z = torch.where(torch.arange(3) > 0, y.sqrt(), 0) * 2\nreturn z[x[:, 0] > 0].sum()",
        "operand = 5\nreturn (y * 2).sqrt()[x > 0].sum() * operand",
    ],
    ids=[
        "mask's name rebound",
        "mask edited by an operator",
        "mask edited by a method",
        "mask read from the result",
        "second reader",
        "reader in a closure",
        "reduced on the way",
        "transposed on the way",
        "mask larger than the operand",
        "mask with a side effect",
        "operand with a side effect",
        "two selections share the work",
        "name taken",
    ],
)
def test_where_the_obvious_rewrite_would_be_wrong(body):
    assert_fixed(body)


@pytest.mark.parametrize(
    ("body", "rewrite"),
    [
        ("return torch.where(x > 0, y.log(), 0).sum()", "torch.where(x > 0, y, 1).log()"),
        ("return torch.where(x == 0, 1, y.sin() / y).sum()", "y.sin() / torch.where(x == 0, 1, y)"),
        ("return (y - 2 * y).pow(2).sum(-1).sqrt().sum()", "_vector_norm(y - 2 * y, dim=-1)"),
    ],
)
def test_the_common_faults_get_the_usual_idiom(body, rewrite):
    assert assert_fixed(body).rewrite.partition("  #")[0] == rewrite


def test_an_installed_package_is_shown_torchs_own_norm():
    incident = incident_in(write_loss("return y.pow(2).sum(-1).sqrt().sum()", "site-packages/library.py"))
    assert suggest(incident).rewrite == "torch.linalg.vector_norm(y, dim=-1)"


@pytest.mark.parametrize(
    ("formula", "use"),
    [
        ("v.pow(2).sum(-1, keepdim=True).sqrt()", "f(y)"),
        ("(v * v).sum() ** 0.5", "f(y[1])"),
        ("v.sigmoid().log()", "f(y - 900 * (x == 0))"),
        ("(1 + v.exp()).log()", "f(y + 900 * (x == 0))"),
        ("v.exp().sum(-1).log()", "f(y + 900 * (x == 0))"),
    ],
)
def test_another_caller_may_pass_integers_or_complex_numbers(formula, use):
    file = write_loss(f"return {use}.sum()", head=f"import torch\n\n\ndef f(v):\n    return {formula}\n")
    before = load(file)
    git_apply(suggest(incident_in(file)).diff)
    after, integers = load(file), torch.tensor([[3, 4], [0, 1]])
    assert value_and_gradient(after.loss, FAULTY)[1].isfinite().all()
    for values in (integers, integers.int(), integers * (0.1 + 0.2j)):
        assert_close(after.f(values), before.f(values))


def test_a_product_that_is_guarded_by_rows_still_takes_integers():
    namespace = {"torch": torch}
    exec(AROUND_NAN_ROWS.definition.format(name="guarded", torch="torch"), namespace)
    assert namespace["guarded"](torch.matmul, torch.tensor([[1, 2]]), torch.tensor([[3], [4]])).tolist() == [[11]]


def test_a_fault_in_the_kept_branch_still_shows():
    _, after, _ = patched("return torch.where(x > 0, (y - y.detach() * (x > 5)).sqrt(), 0).sum()")
    assert not value_and_gradient(after, HEALTHY + 10)[1].isfinite().all()


def test_a_gradient_taken_inside_the_loss():
    _, after, _ = patched("""
        p = y + torch.zeros_like(y, requires_grad=True)
        energy = p.square().sum(1).sqrt()[x[:, 0] > 0].sum()
        return torch.autograd.grad(energy, p, create_graph=True)[0][:, 0].sum()
    """)
    by_hand = value_and_gradient(lambda w, x: (w[0] * x[:, 0] / (w * x).norm(dim=1)).sum(), FAULTY[[0, 2, 3]])
    assert_close(value_and_gradient(after, FAULTY), by_hand)


@pytest.mark.parametrize("product", ["z = error * mask", "z = error + 0\nz *= mask", "z = mask\nz.mul_(error)"])
def test_a_product_with_a_mask_selects(product):
    _, after, _ = patched(f"error, mask = (y - x / x).square(), (x > 0).double()\n{product}\nreturn z.sum()")
    by_hand = value_and_gradient(lambda w, x: (w * x - 1)[x > 0].square().sum(), FAULTY)
    assert_close(value_and_gradient(after, FAULTY), by_hand)


def test_a_scalar_operand_does_not_change_the_dtype():
    _, after, _ = patched("z = x.float() / w[0] / x.float()\nassert z.dtype == torch.float32\nreturn z[x > 0].sum()")
    assert_close(value_and_gradient(after, FAULTY)[1][0].item(), -9 / 0.9**2, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("body", "by_hand"),
    [
        ("p = (y - x).softmax(1)\nreturn p.log().sum()", lambda y, x: (y - x).log_softmax(1)),
        ("return torch.log(torch.sigmoid(y - x)).sum()", lambda y, x: -torch.logaddexp(x - y, 0 * x)),
        ("return torch.log(1 + y.exp()).sum()", lambda y, x: torch.logaddexp(y, 0 * x)),
        ("return y.exp().log1p().sum()", lambda y, x: torch.logaddexp(y, 0 * x)),
        ("return y.exp().sum(1, keepdim=True).log().sum()", lambda y, x: y.logsumexp(1)),
    ],
)
def test_a_skipped_overflow_gets_the_stable_function(body, by_hand):
    x = HEALTHY * 1e5
    _, after, _ = patched(body, x)
    assert_close(value_and_gradient(after, x), value_and_gradient(lambda w, x: by_hand(w * x, x).sum(), x))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return y.log().sum()", "no repair was proven"),
        ("return ((w - w.detach() + x).sqrt() ** 2).sum()", "no repair was proven"),
        ("def root(v):\n    return v.sqrt()\nreturn root(y)[x > 0].sum()", "in another function"),
        ("def root(v):\n    return v.sqrt()\nreturn root(y * y).sum() + root(w).sum()", "several callers"),
        ("root = torch.sqrt\nreturn root(y)[x > 0].sum()", "no rewrite of `sqrt`"),
        ("z = [y + 1]\nz[0] /= y\nreturn z[0][x > 0].sum()", "evaluated twice"),
        ("return sum(r for r in (y * 2).sqrt()[x > 0])", "not valid Python"),
    ],
)
def test_advice_only(body, reason):
    incident = incident_in(write_loss(body))
    patch = build_patch([incident], Path.cwd())
    assert (suggest(incident), patch.diff) == (None, b"")
    assert reason in patch.refused[incident.place][1]


@pytest.mark.parametrize(
    "body",
    [
        "block.linear = torch.nn.Linear(3, 3, bias=False)\ndel block.linear.weight\n"
        "block.linear.weight = w.outer(w)\nreturn block.linear(x / x)[x > 0].sum()",
        "block.softmax = torch.nn.Softmax(1)\nreturn block.softmax(y + x.bool().log())[x[:, 0] > 0, 0].sum()",
        "block.softmax = torch.nn.Softmax(1)\nreturn block.softmax(y * 1e5).log().sum()",
    ],
)
def test_a_layer_is_not_taken_for_a_tensors_method(body):
    assert suggest(incident_in(write_loss(f"block = torch.nn.Module()\n{body}"))) is None


def test_a_site_that_was_live_on_another_step_is_not_patched():
    file = write_loss("return (w - w.detach() + x).sqrt()[x[:, 0] > 0].sum()")
    repaired, skipped = incident_in(file), incident_in(file, HEALTHY * torch.tensor([1, 0, 1]))
    assert (repaired.action, skipped.action) == ("repaired", "skipped")
    assert build_patch([repaired], Path.cwd()).diff
    assert not build_patch([repaired, skipped], Path.cwd()).diff


def test_a_policy_without_repairs_gets_a_suggestion_but_no_diff():
    with pytest.raises(TrainingHalted) as halted:
        incident_in(write_loss("return torch.where(x > 0, y.log(), 0).sum()"), policy="strict")
    fix = suggest(halted.value.incident)
    assert (fix.rewrite, fix.diff) == ("torch.where(x > 0, y, 1).log()", "")


MODULE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), {}, nn.Linear(4, 3))
        self.criterion = nn.HuberLoss(reduction="none")

    def forward(self, x, target, keep):
        return self.criterion(self.net(x), target)[keep].sum()
"""


def module_incident(middle, x, target, keep):
    Path("model.py").write_text(MODULE.format(middle))
    model = load("model.py").Model().double()
    return model, Guarded(model).step(lambda: model(x, target, keep)).incident


def test_nan_rows_through_the_layers_of_a_module():
    keep = FAULTY[:, 0] > 0
    x = HEALTHY.masked_fill(~keep[:, None], NAN)
    model, incident = module_incident("nn.GELU()", x, x, keep)
    git_apply(suggest(incident).diff)
    fixed = load("model.py").Model().double()
    fixed.load_state_dict(model.state_dict())
    fixed(x, x, keep).backward()
    assert_close(flat_gradient(fixed), plain_gradient(model, lambda: model(x[keep], x[keep], keep[keep])))
    assert fixed(x, HEALTHY, ~keep).isnan(), "a NaN row that is used must not turn into zeros"


@pytest.mark.parametrize(("middle", "bad"), [("nn.Softmax(1)", NAN), ("nn.GELU()", INF)])
def test_an_unlisted_layer_or_an_infinite_row_gets_advice(middle, bad):
    keep = FAULTY[:, 0] > 0
    _, incident = module_incident(middle, HEALTHY.masked_fill(~keep[:, None], bad), HEALTHY, keep)
    assert (incident.action, suggest(incident)) == ("repaired", None)
