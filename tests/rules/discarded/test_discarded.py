"""The rule Discarded, against the fix by hand."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import INF, NAN, Guarded, Weights, assert_repairs, assert_skips, plain_gradient
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from gradguard import ops

X = torch.tensor([[2.0, 0.0, 3.0], [1.5, 4.0, 5.0]])
KEEP = X > 0


@pytest.fixture
def model():
    return Weights([1.0, 1.5, 2.0])


def assigned(y):
    y = y.clone()
    y[~KEEP] = 1.0
    return y


def zeroed_view(y):
    y = y.clone()
    y[0, 1].zero_()
    return y


SELECTIONS = {
    "where": lambda y: torch.where(KEEP, y, 1.0),
    "masked_fill": lambda y: y.masked_fill(~KEEP, 1.0),
    "boolean index": lambda y: y[KEEP],
    "slice": lambda y: y[:, ::2],
    "unbind": lambda y: y.unbind(1)[2],
    "split": lambda y: y.split(1)[1],
    "gather": lambda y: y.gather(1, torch.tensor([[0], [1]])),
    "assignment": assigned,
    "zero_ on a view": zeroed_view,
    "max": lambda y: y.max(1).values,
    "max of all": lambda y: y.max(),
    "amax": lambda y: y.amax(1),
    "maximum": lambda y: torch.maximum(y, torch.tensor(0.1)),
    "topk": lambda y: y.topk(2).values,
    "max_pool": lambda y: F.max_pool1d(y, 3),
    "scatter max": lambda y: torch.zeros(2, 1).scatter_reduce(1, torch.zeros(2, 3).long(), y, "amax"),
    "clamp": lambda y: y.clamp(min=0.1),
    "relu": lambda y: F.relu(y - 0.1),
    "tril": lambda y: y.tril(),
    "negative pad": lambda y: F.pad(y, (-2, 0)),
    "nll_loss": lambda y: F.nll_loss(y, torch.tensor([-100, 1])),
    "float mask": lambda y: y * KEEP.float(),
    "boolean mask": lambda y: KEEP * y,
    "broadcast mask": lambda y: y * torch.tensor([[0], [1]]),
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("singular", [torch.sqrt, torch.log], ids=["finite value", "infinite value"])
def test_each_selection(model, select, singular):
    def by_hand():
        safe = singular(torch.where(KEEP, X * model.w, 1.0))
        return select(torch.where(KEEP, safe, -1.0)).square().sum()

    assert_repairs(model, lambda: select(singular(X * model.w)).square().sum(), by_hand)


SINGULAR_OPS = {
    "reciprocal": lambda x: 1 / x,
    "divide by itself": lambda x: x.sin() / x,
    "fractional power": lambda x: x**0.3,
    "own exponent": lambda x: (x - 1) ** (x + 0.5),
    "rsqrt": torch.rsqrt,
    "acos": lambda x: torch.acos(1 - x / 20),
    "atanh": lambda x: torch.atanh(1 - x / 20),
    "lgamma": torch.lgamma,
    "overflow": lambda x: torch.exp(200 * (x == 0) + x / 9),
    "entr": torch.special.entr,
    "complex root": lambda x: torch.complex(x, x).sqrt().imag,
    "in place": lambda x: x.clone().pow_(-0.5),
    "in place on a view": lambda x: torch.cat([x, x])[:2].log_(),
    "in half precision": lambda x: x.bfloat16().log().float(),
}


@pytest.mark.parametrize("op", SINGULAR_OPS.values(), ids=SINGULAR_OPS)
def test_each_op(model, op):
    assert_repairs(
        model, lambda: op(X * model.w)[KEEP].sum(), lambda: op(torch.where(KEEP, X * model.w, 2))[KEEP].sum()
    )


@pytest.mark.parametrize("clean", [torch.nansum, torch.nanmean, lambda y: y.nan_to_num().sum()])
def test_reductions_that_drop_nan(model, clean):
    target = torch.where(KEEP, 1.0, NAN)
    assert_repairs(
        model,
        lambda: clean((X * model.w - target) ** 2),
        lambda: clean(torch.where(KEEP, (X * model.w - 1) ** 2, NAN)),
    )


def test_an_ignored_label():
    model, x, labels = nn.Linear(3, 4), torch.randn(5, 3), torch.tensor([0, 1, -100, 3, 2])
    x[2] = NAN
    assert_repairs(
        model,
        lambda: F.cross_entropy(model(x), labels, label_smoothing=0.1),
        lambda: F.cross_entropy(model(x.nan_to_num()), labels, label_smoothing=0.1),
    )


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(4, 4, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(6, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU()),
    "frozen batch norm": lambda: nn.BatchNorm1d(6).eval(),
    "rms norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4), nn.PReLU()),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_a_nan_sample_through_library_layers(make):
    model, x, keep = make(), torch.randn(3, 6, 4), torch.tensor([True, False, True])
    x[1] = NAN
    assert_repairs(model, lambda: model(x)[keep].sin().mean(), lambda: model(x[keep]).sin().mean())


def test_fused_attention_with_a_mask_of_minus_infinity(model):
    x, bias = torch.randn(2, 1, 4, 3), torch.full((4, 4), -INF).triu(1)
    x[1] = NAN

    def attend(x):
        return F.scaled_dot_product_attention(x * model.w, x, x * model.w, bias)[0].square().sum()

    assert_repairs(model, lambda: attend(x), lambda: attend(x[:1]))


def test_a_singular_matrix_in_a_batch(model):
    matrices = torch.stack([torch.eye(3) + 0.1, torch.zeros(3, 3)])
    assert_repairs(
        model,
        lambda: torch.linalg.slogdet(matrices * model.w)[1][0],
        lambda: torch.linalg.slogdet(matrices[0] * model.w)[1],
    )


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, power, x):
        ctx.save_for_backward(x)
        ctx.power = power
        return x**power

    @staticmethod
    def backward(ctx, grad):
        return None, grad * ctx.power * ctx.saved_tensors[0] ** (ctx.power - 1)


root = Root.apply  # bound before any patch exists, as users do


@pytest.mark.xfail(torch.__version__ >= "2.14", reason="an alias of `apply` is bound to native code there")
def test_a_users_function(model):
    incident = assert_repairs(
        model, lambda: root(0.5, X * model.w)[KEEP].sum(), lambda: (X * model.w)[KEEP].sqrt().sum()
    )
    assert incident.culprits[0].op == "Root.apply"


def selectively(block, x):
    def contexts():
        return create_selective_checkpoint_contexts(
            lambda _, op, *__, **___: (
                CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE
            )
        )

    return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


CHECKPOINTS = {
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "non-reentrant": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "nested": lambda block, x: checkpoint(lambda y: checkpoint(block, y, use_reentrant=True), x, use_reentrant=False),
    "selective": selectively,
}


@pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("fault", ["root", "mask product"])
def test_checkpointing(model, run, fault):
    model.head = nn.Linear(3, 2)

    def block(x):
        y = torch.where(KEEP, x.sqrt(), 0.0) if fault == "root" else (x.sqrt() * (x / x)) * KEEP
        return model.head(y).abs()

    assert_repairs(
        model,
        lambda: run(block, X * model.w).sum(),
        lambda: model.head(torch.where(KEEP, X * model.w, 1.0).sqrt() * KEEP).abs().sum(),
        needs_a_trace=run in (CHECKPOINTS["reentrant"], CHECKPOINTS["nested"]),
    )


def test_forces_from_a_distance_matrix_with_a_masked_diagonal():
    model, atoms = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1, bias=False)), torch.randn(4, 3)
    apart = ~torch.eye(4, dtype=torch.bool)

    def loss(diagonal):
        position = atoms.clone().requires_grad_()
        distance = ((position[:, None] - position).square().sum(-1) + diagonal * ~apart).sqrt()
        energy = torch.where(apart, model(distance[..., None])[..., 0], 0.0).sum()
        return (torch.autograd.grad(energy, position, create_graph=True)[0] - 1).square().mean()

    assert_repairs(model, lambda: loss(0.0), lambda: loss(1.0))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_backward_with_create_graph_keeps_second_derivatives():
    model = Weights([4.0])
    optimizer = Guarded(model).optimizer

    def closure():
        optimizer.zero_grad()
        (torch.tensor([1.0, 0.0]) * model.w).sqrt()[0].backward(create_graph=True)

    optimizer.step(closure)
    assert model.w.grad.item() == 0.25
    assert optimizer.incidents[0].action == "repaired"


class NoSlopeAtZero(torch.autograd.Function):
    """The square, written so that its backward erases whatever arrives at zero."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad = grad * 2 * x
        grad[x == 0] = 0
        return torch.where(x == 0, 0.0, grad)


NOT_SELECTIONS = {
    "square": lambda y: y**2,
    "product with itself": lambda y: y * y,
    "cosine": torch.cos,
    "sinc": torch.sinc,
    "norm": lambda y: y[:, None].norm(dim=1) ** 2,
    "cdist": lambda y: torch.cdist(y[:, None], torch.zeros(1, 1)) ** 2,
    "cdist, partly discarded": lambda y: torch.cdist(y[:, None], torch.tensor([[0.0], [7.0]]))[:, 0] ** 2,
    "std": lambda y: torch.stack([y, -y]).std(0) ** 2,
    "a Function's own where": NoSlopeAtZero.apply,
    "a Function's own where, partly discarded": lambda y: NoSlopeAtZero.apply(y)[:2],
    "a weight of zero that is no mask": lambda y: y * torch.tensor([0.0, 0.5, 2.0]),
    "selected on one path only": lambda y: y[1:].sum() + y**2,
}


@pytest.mark.parametrize("use", NOT_SELECTIONS.values(), ids=NOT_SELECTIONS)
def test_a_zero_cotangent_is_no_proof(use):
    model = Weights([0.0, 1.0, 4.0])
    assert_skips(model, lambda: use(model.w.sqrt()).sum())


def test_clamp_does_not_discard_a_nan_that_it_passes_on():
    model = Weights([-1.0, 4.0])
    assert_skips(model, lambda: model.w.sqrt().clamp(max=5).sum())


def test_a_nan_sample_that_shares_batch_statistics_is_not_discarded():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(4, 3)
    x[0] = NAN
    assert_skips(model, lambda: model(x)[1:].sum())


def test_a_repaired_gradient_with_a_poisoned_buffer_is_skipped(model):
    model.register_buffer("peak", torch.zeros(()))

    def loss():
        y = (X * model.w).log()
        model.peak.copy_(y.detach().min())
        return y[KEEP].sum()

    incident = assert_skips(model, loss)
    assert "buffer peak" in incident.symptoms
    assert (incident.culprits[0].op, model.peak) == ("log", 0)


def test_a_swap_proves_itself_again_on_each_step():
    """Good, discarded, live, discarded: the same line, with slopes that are easy to check."""
    model = Weights([0.0, 4.0])
    guarded = Guarded(model)

    def step(shift, keep):
        return guarded.step(lambda: (model.w + shift).sqrt()[torch.tensor(keep)].square().sum())

    assert step(1.0, [True, True]).gradient.tolist() == pytest.approx([1, 1])
    assert step(0.0, [False, True]).gradient.tolist() == [0, 1]
    assert step(0.0, [True, True]).incident.action == "skipped"
    assert step(0.0, [False, True]).gradient.tolist() == [0, 1]
    assert [swap.mended_steps for swap in guarded.optimizer.swaps] == [2]


@pytest.mark.parametrize("setting", ["autocast", *CHECKPOINTS])
def test_faults_with_healthy_steps_between_them(model, setting):
    model.head = nn.Linear(3, 2)
    guarded, run = Guarded(model), CHECKPOINTS.get(setting, lambda block, x: block(x))

    def loss(x, inner=lambda x: x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=setting == "autocast"):
            return run(lambda x: model.head(torch.where(KEEP, inner(x).sqrt(), 0.0)), x * model.w).float().sin().sum()

    for step, shift in enumerate([0, 1, 1, 0, 1, 0]):
        expected = plain_gradient(model, functools.partial(loss, X + shift, lambda x: torch.where(KEEP, x, 1.0)))
        outcome = guarded.step(functools.partial(loss, X + shift))
        torch.testing.assert_close(outcome.gradient, expected)
        is_replayed = setting in ("reentrant", "nested") and not shift
        assert not step or (outcome.incident, outcome.forwards > 1) == (None, is_replayed)


def test_a_swap_covers_its_own_call_site_only(model):
    guarded = Guarded(model)

    def loss(first, second):
        return (first * model.w).sqrt()[KEEP].sum() + (second * model.w).sqrt()[KEEP].sum()

    assert guarded.step(lambda: loss(X, X + 1)).incident.action == "repaired"
    assert guarded.step(lambda: loss(X + 1, X)).incident.action == "repaired"
    first, second = (swap.site for swap in guarded.optimizer.swaps)
    assert (first.line, first.op) == (second.line, second.op)
    assert first.column < second.column


def test_healthy_steps_after_a_swap_are_bit_identical(model):
    guarded = Guarded(model)

    def loss(x):
        return (x * model.w).sqrt()[KEEP].sin().sum()

    guarded.step(lambda: loss(X))
    assert guarded.step(lambda: loss(X + 1)).gradient.equal(plain_gradient(model, lambda: loss(X + 1)))
    assert guarded.optimizer.swaps[0].mended_steps == 1


def test_nan_padding_through_32_layers_on_32_lines(tmp_path):
    lines = "".join(f"    x = x + torch.tanh(layers[{depth}](x))\n" for depth in range(32))
    source = tmp_path / "deep.py"
    source.write_text(f"import torch\ndef forward(layers, x):\n{lines}    return x\n")
    module = {}
    exec(compile(source.read_text(), source, "exec"), module)
    layers, x, real = nn.ModuleList(nn.Linear(4, 4) for _ in range(32)), torch.randn(2, 5, 4), torch.ones(2, 5).bool()
    x[1, 3:], real[1, 3:] = NAN, False

    def loss():
        return module["forward"](layers, x)[real].square().mean()

    assert Guarded(layers).step(loss).forwards - 1 <= 4
    incident = assert_repairs(layers, loss, lambda: module["forward"](layers, x[real]).square().mean())
    assert incident.replays <= 4
    assert {culprit.line for culprit in incident.culprits if culprit.op == "linear"} == set(range(3, 35))


@pytest.mark.parametrize("size", [6, 70_000])
def test_our_own_where_selects_and_large_tensors_go_through_its_kernel(size):
    model, x = Weights([1.5]), torch.rand(size) * (torch.arange(size) % 3 > 0)
    assert_repairs(
        model,
        lambda: ops.where(x > 0, (x * model.w).sqrt(), 0).mean(),
        lambda: (x[x > 0] * model.w).sqrt().sum() / size,
    )
    assert_skips(model, lambda: ops.where(x >= 0, (x + model.w - 1.5).sqrt(), 0).mean())


def test_a_selective_checkpoint_does_not_save_the_guards_own_ops():
    model, x = Weights([1.0, 2.0]), torch.tensor([0.0, 4.0])
    contexts = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor]
    )

    def loss():
        return checkpoint(lambda w: (x * w).log() * 2, model.w, use_reentrant=False, context_fn=contexts)[1]

    assert_repairs(model, loss, lambda: (x[1] * model.w[1]).log() * 2)
