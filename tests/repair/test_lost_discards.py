"""A skip says so when the guard could not follow a selection, and only then."""

import pytest
import torch
from harness import INF, NAN, Weights, assert_repairs, assert_skips


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(2 * grad.numpy())


def test_a_discard_that_is_lost_in_a_factorization():
    model, x = Weights(torch.rand(3, 3) + 3 * torch.eye(3)), torch.ones(3, 3)
    x[2] = NAN
    incident = assert_skips(model, lambda: torch.linalg.lu_factor_ex(x * model.w, pivot=True)[0][0].sum())
    assert "lost_discard" in incident.reason_codes
    assert "through `linalg_lu_factor_ex`" in incident.reason


def test_a_discard_that_is_lost_outside_torch():
    model = Weights([0.0, 1.0])
    assert "through `Opaque.apply`" in assert_skips(model, lambda: Opaque.apply(model.w.log())[1]).reason


def test_a_live_fault_beside_a_discarded_one_is_no_lost_discard():
    model = Weights([-1.0, 0.0, 4.0])
    assert "lost_discard" not in assert_skips(model, lambda: model.w.sqrt().exp()[1:].sum()).reason_codes


@pytest.mark.parametrize("op", [torch.linalg.inv, lambda x: torch.linalg.solve(x, x.tanh() + 1)], ids=["inv", "solve"])
def test_a_discarded_matrix_of_infinities(op):
    model, x = Weights(torch.rand(3, 3) + 1), torch.randn(3, 3, 3) + 3 * torch.eye(3)
    x[2] = INF
    assert_repairs(model, lambda: op(x * model.w)[:2].sum(), lambda: op(x[:2] * model.w).sum())


def test_a_signed_root_whose_sign_gets_a_harmless_nan():
    model, x = Weights([1.0, 2.0]), torch.tensor([-4.0, NAN])

    def signed_root(x):
        return x.sign() * x.abs().sqrt()

    losses = lambda: signed_root(x * model.w)[0], lambda: signed_root(x[0] * model.w[0])
    assert_repairs(model, *losses, needs_a_trace=True)
