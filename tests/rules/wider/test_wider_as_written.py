"""A repair in a wider type keeps what the model's own type decides on healthy steps. The answer is the fix by hand."""

import pytest
import torch
import torch.nn.functional as F
from harness import Guarded, Weights, assert_skips, plain_gradient
from torch import nn

KEEP = torch.tensor([[1.0, 1, 1, 1], [1, 1, 0, 0]])
MASK = (1 - KEEP[:, :, None] * KEEP[:, None]) * -1e9  # it hides the padded queries' rows whole
NEARLY_SINGULAR = torch.tensor([1, 1, 1, 1e-8])


def in_place(x):
    scores = x @ x.mT
    scores += MASK
    return scores.softmax(-1) @ x


LAYERS = {
    "RMSNorm": lambda x: nn.RMSNorm(4)(x * 1e-4),
    "rms_norm": lambda x: torch.rms_norm(x * 1e-4, [4]),
    "rms_norm with an epsilon": lambda x: F.rms_norm(x * 1e-4, [4], eps=1e-9),
    "pinv": lambda x: torch.linalg.pinv(torch.diag_embed((2 + x[:, 0].tanh()) * NEARLY_SINGULAR)),
    "the nearest pixel": lambda x: F.interpolate(x.repeat(1, 1, 6), 152) * torch.linspace(0, 2, 152),
    "an added mask": lambda x: (x @ x.mT + MASK).softmax(-1) @ x,
    "a subtracted mask": lambda x: (x @ x.mT - MASK.abs()).softmax(-1) @ x,
    "a mask in place": in_place,
    "a bias after a fill": lambda x: ((x @ x.mT).masked_fill(MASK < 0, -1e9) + x).softmax(-1) @ x,
    "baddbmm": lambda x: torch.baddbmm(MASK, x, x.mT).softmax(-1) @ x,
    "fused attention": lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=MASK),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_underflow_behind_a_layer_that_depends_on_its_type(name):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4, 4)

    def loss(is_stable=False):
        scores = -0.5 * (LAYERS[name](model(x)).mean(1) - 18).square()
        return -(scores.logsumexp(1) if is_stable else scores.exp().sum(1).log()).mean()

    expected, guarded = plain_gradient(model, lambda: loss(is_stable=True)), Guarded(model)
    first, later = guarded.step(loss), guarded.step(loss)
    assert first.incident.action == "repaired", first.incident.reason
    for outcome in first, later:
        assert (outcome.gradient - expected).norm() < 1e-4 * expected.norm()


def softplus(z, is_stable):
    return (F.softplus(z + 100) if is_stable else (1 + (z + 100).exp()).log()).sum()


VECTORS = {
    "eigh": lambda x: torch.linalg.eigh(x.mT @ x).eigenvectors,
    "svd": lambda x: torch.linalg.svd(x).Vh + torch.linalg.svd(x).U[:, :6, :6],
    "the older svd": lambda x: x.svd().V,
}


@pytest.mark.parametrize("vectors", VECTORS.values(), ids=VECTORS)
def test_a_decompositions_vectors_keep_their_signs(vectors):
    torch.manual_seed(0)
    model, x = nn.Linear(6, 6), torch.randn(64, 12, 6)

    def loss(is_stable=False):
        features = model(x)
        return softplus(features @ vectors(features.detach()), is_stable)

    expected, guarded = plain_gradient(model, lambda: loss(is_stable=True)), Guarded(model)
    for _ in range(2):
        assert (guarded.step(loss).gradient - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("draw", [nn.FractionalMaxPool2d(2, 9), lambda x: nn.Conv2d(1, 1, 3)(x)], ids=["pool", "conv"])
def test_a_draw_that_a_wider_type_would_change_causes_a_skip(draw):
    model, x = Weights([1.0]), torch.randn(8, 1, 32, 32)
    assert_skips(model, lambda: (1 + (draw(x * model.w) + 100).exp()).log().mean())


@pytest.mark.parametrize(("caches", "action"), [(True, "skipped"), (False, "repaired")])
def test_a_loop_inside_autocast_may_train_on_older_weights_than_a_wide_pass_reads(caches, action):
    model = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(model.weight)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=caches):
        outcome = Guarded(model).step(lambda: (1 + model(torch.full((1, 2), 64.0)).exp()).log().sum())
    assert (outcome.incident.action, "steps_inside_autocast" in outcome.incident.reason_codes) == (action, caches)
