"""A repair in a wider type keeps what the model's own type decides on healthy steps. The answer is the fix by hand."""

import pytest
import torch
import torch.nn.functional as F
from harness import Guarded, plain_gradient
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
