"""The rule Registered, with the shipped entries and a user's own."""

import importlib
import sys
import textwrap

import pytest
import torch
from harness import NAN, Guarded, Weights, assert_repairs, plain_gradient
from scipy.spatial.transform import Rotation
from torch.utils.checkpoint import checkpoint

import gradguard
from gradguard.rules.registered import registry

LIBRARY = """
import torch

def sinc(x):
    return torch.sin(x) / x

def calls_sinc(x):
    return sinc(x)

def safe_sinc(x):
    return torch.sinc(x / torch.pi)
"""
PYTORCH3D = """
import torch

class _CompositeAlphaPoints(torch.autograd.Function):
    # A stand-in with the real argument order, and a backward that divides by 1 - alpha.
    @staticmethod
    def forward(ctx, features, alphas, points_idx):
        clear = torch.cumprod(1 - alphas, 1).roll(1, 1)
        clear[:, 0] = 1
        terms = features[:, points_idx].transpose(0, 1) * clear[:, None]
        ctx.save_for_backward(terms, alphas)
        return (terms * alphas[:, None]).sum(2)

    @staticmethod
    def backward(ctx, grad):
        terms, alphas = ctx.saved_tensors
        own = (terms * grad[:, :, None]).sum(1)
        behind = (own * alphas).flip(1).cumsum(1).flip(1) - own * alphas
        return None, own - behind / (1 - alphas), None

def alpha_composite(pointsidx, alphas, pt_clds):
    return _CompositeAlphaPoints.apply(pt_clds, alphas, pointsidx)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes a module and imports it, for one test."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    names = []

    def write(name, source):
        file = tmp_path / f"{name.replace('.', '/')}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        names.append(name.partition(".")[0])
        return importlib.import_module(name)

    yield write
    for name in [each for each in sys.modules if each.partition(".")[0] in names]:
        del sys.modules[name]


@pytest.mark.parametrize("how", ["function", "path", "policy"])
def test_a_users_entry_gives_a_value_where_there_was_nan(install, how):
    if how == "path":
        gradguard.register("signals.sinc", "signals.safe_sinc")
        assert "signals" not in sys.modules
    signals, model = install("signals", LIBRARY), Weights([0.0, 2.0])
    if how == "function":
        gradguard.register("signals.sinc", signals.safe_sinc)
    policy = {"registry": [{"target": "signals.sinc", "replacement": "signals.safe_sinc"}]} if how == "policy" else None
    original, guarded = signals.sinc, Guarded(model, policy)
    first, second = (guarded.step(lambda: signals.calls_sinc(model.w).sum()) for _ in range(2))
    expected = torch.tensor([0, (2 * torch.cos(torch.tensor(2.0)) - torch.sin(torch.tensor(2.0))) / 4])
    torch.testing.assert_close([first.gradient, second.gradient], [expected] * 2)
    assert first.loss == 1 + original(torch.tensor(2.0))
    culprit = first.incident.culprits[0]
    assert (first.incident.fidelity, culprit.rule, culprit.op, culprit.replacement) == (
        "exact",
        "registered",
        "div",
        "signals.safe_sinc",
    )
    assert (second.incident, second.forwards, signals.sinc) == (None, 1, original)

    model.w.data[0] = 1
    assert guarded.step(lambda: signals.sinc(model.w).sum()).gradient.equal(
        plain_gradient(model, lambda: original(model.w).sum())
    )
    assert [(swap.site.op, swap.rules, swap.mended_steps) for swap in guarded.optimizer.swaps] == [
        ("signals.sinc", {"registered"}, 2)
    ]


def test_a_name_imported_elsewhere_and_under_a_checkpoint(install):
    signals, user = (
        install("signals", LIBRARY),
        install("user", "from signals import sinc as f\ndef g(x): return f(x * 2).exp()"),
    )
    gradguard.register("signals.sinc", signals.safe_sinc)
    model = Weights([0.0, 2.0])
    assert_repairs(
        model,
        lambda: checkpoint(user.g, model.w, use_reentrant=False).sum(),
        lambda: signals.safe_sinc(model.w * 2).exp().sum(),
    )


@pytest.mark.parametrize(
    ("replacement", "fidelity", "values", "code"),
    [
        (torch.sinc, "exact", [0.0, 2.0], "replacement_differs"),
        ("signals.safe_sinc", "exact", [0.0, 0.0], "replacement_differs"),
        ("signals.safe_sinc", "approximate", [0.0, 2.0], None),
        ("signals.missing", "exact", [0.0, 2.0], "replacement_raised"),
    ],
    ids=["other values", "no finite output to compare", "a fidelity that is not accepted", "no such function"],
)
def test_a_replacement_without_its_proof_is_not_used(install, replacement, fidelity, values, code):
    signals, model = install("signals", LIBRARY), Weights(values)
    gradguard.register("signals.sinc", replacement, fidelity)
    incident = Guarded(model).step(lambda: signals.sinc(model.w).sum()).incident
    assert incident.action == "skipped"
    assert ("replacement of signals.sinc" in incident.reason) == (fidelity == "exact")
    assert code is None or code in incident.reason_codes


def test_the_proof_is_needed_again_on_each_step_and_a_nan_operand_is_never_hidden(install):
    signals, model = install("signals", LIBRARY), Weights([0.0, 2.0, 1.0])
    gradguard.register("signals.sinc", lambda x: signals.safe_sinc(x.nan_to_num().clamp(max=3)))
    guarded = Guarded(model)
    scales = [torch.tensor(each) for each in ([1, 1, 1.0], [1, 2, 1.0], [1, 1, NAN])]
    outcomes = [guarded.step(lambda scale=scale: signals.sinc(model.w * scale).sum()) for scale in scales]
    assert [each.incident.action for each in outcomes] == ["repaired", "skipped", "skipped"]


def test_pytorch3d_compositing(install):
    compositing = install("pytorch3d.renderer.compositing", PYTORCH3D)
    model, indices = Weights([1.0, 0.5, 0.5]), torch.arange(3).view(1, 3, 1, 1)
    features = torch.tensor([[1.0, 2.0, 3.0]])
    outcome = Guarded(model).step(
        lambda: compositing.alpha_composite(indices, model.w.view(1, 3, 1, 1), features).sum()
    )
    assert (outcome.gradient.tolist(), outcome.incident.culprits[0].rule) == ([-0.75, 0, 0], "registered")
    assert "apply" not in vars(compositing._CompositeAlphaPoints)


def slopes(function, point, weights):
    """Central differences through SciPy, in float64."""
    point, step = point.detach().double(), 1e-6
    moves = torch.eye(point.numel(), dtype=torch.float64).view(-1, *point.shape) * step
    values = [[torch.from_numpy(function((point + sign * move).numpy())) for sign in (1, -1)] for move in moves]
    return torch.stack([((ahead - behind) * weights).sum() / (2 * step) for ahead, behind in values]).float()


def test_old_kornia_gets_the_true_gradient_at_zero_rotation(old_kornia):
    model, weights = Weights([[0.0, 0.0, 0.0], [0.3, -0.2, 0.5]]), torch.randn(2, 4)
    outcome = Guarded(model).step(lambda: (old_kornia.angle_axis_to_quaternion(model.w) * weights).sum())
    expected = slopes(lambda v: Rotation.from_rotvec(v).as_quat(scalar_first=True), model.w, weights)
    torch.testing.assert_close(outcome.gradient, expected, rtol=1e-4, atol=1e-6)
    assert {each.rule for each in outcome.incident.culprits} == {"registered"}


def test_old_kornias_other_quaternion_order_is_caught(old_kornia):
    half_turn = torch.diag(torch.tensor([1.0, -1.0, -1.0]))
    matrices = torch.stack([half_turn, torch.from_numpy(Rotation.from_rotvec([0.3, -0.2, 0.5]).as_matrix()).float()])
    model, weights = Weights(matrices), torch.randn(2, 4)

    def loss():
        return (old_kornia.rotation_matrix_to_quaternion(model.w) * weights).sum()

    outcome = Guarded(model).step(loss)
    assert outcome.incident.action == "repaired"
    assert "registered" not in {each.rule for each in outcome.incident.culprits}
    assert outcome.loss == loss()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.sinc, torch.sinc), TypeError, "`target` must be an import path"),
        (("sinc", torch.sinc), ValueError, "expected an import path"),
        (("a.b", 3), TypeError, "`replacement` must be callable"),
        (("a.b", "c.d", "perfect"), ValueError, "exact, convention, partial, approximate"),
    ],
)
def test_a_bad_entry(arguments, error, message):
    with pytest.raises(error, match=message):
        gradguard.register(*arguments)
