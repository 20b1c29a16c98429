"""Discards through ops whose backward formula hides them. tests/sweeps/operators.py tries all of torch's ops."""

import pytest
import torch
import torch.nn.functional as F
from harness import INF, NAN, Guarded, Weights, assert_repairs

WINDOW = torch.hann_window(4)
OPS = {
    "rfft": lambda x: torch.fft.rfft(x).abs(),
    "stft": lambda x: torch.stft(x.flatten(1), 4, window=WINDOW, return_complex=True).abs(),
    "round": lambda x: x.round() * x,
    "sign": lambda x: x.sign() + x,
    "floor division": lambda x: torch.div(x, x[..., :1], rounding_mode="floor") * x,
    "power of zero": lambda x: x**0 + x,
    "normal": lambda x: torch.normal(x, 0.0) * x,
    "copy of a view": lambda x: torch.diagonal_copy(x, 0, 1, 2),
    "cumprod": lambda x: x.cumprod(-1),
    "logcumsumexp": lambda x: x.logcumsumexp(-2),
    "matrix_exp": torch.linalg.matrix_exp,
    "wide qr": lambda x: torch.linalg.qr(x[:, :2])[1],
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_discarded_sample(op):
    model, x = Weights(torch.rand(3, 3) + 0.5), torch.randn(3, 3, 3)
    x[2] = NAN
    losses = lambda: op(x * model.w)[:2].sin().sum(), lambda: op(x[:2] * model.w).sin().sum()
    assert_repairs(model, *losses, needs_a_trace=op is OPS["sign"])


@pytest.mark.parametrize("padding", [NAN, INF])
@pytest.mark.parametrize("scan", [torch.cumprod, torch.logcumsumexp])
def test_a_scan_over_padding(scan, padding):
    model, x = Weights([0.5, 1.5, 2.0, 1.0]), torch.tensor([[1.0, 2, 3, 4], [2, 0, 1, 1], [3, 1, 1, 1]])
    real = torch.arange(4) < torch.tensor([[4], [3], [1]])

    def loss(x):
        return scan(x * model.w + model.w - model.w.detach(), -1)[real].sin().sum()

    assert_repairs(model, lambda: loss(x.masked_fill(~real, padding)), lambda: loss(x))


def test_the_triangle_that_a_solve_does_not_read():
    model, x = Weights(torch.rand(3, 3) + 2), torch.ones(3, 3).triu()

    def loss(x):
        return torch.linalg.solve_triangular((x * model.w).log(), torch.ones(3, 1), upper=True).sum()

    assert_repairs(model, lambda: loss(x), lambda: loss(torch.ones(3, 3)))


def test_the_rows_that_a_bag_does_not_read():
    model, bags = Weights([[0.0, 0.0], [1.0, 2.0], [3.0, 1.0]]), torch.tensor([[1, 2], [2, 2]])

    def loss(table, bags):
        return F.embedding_bag(bags, table / table.sum(1, keepdim=True)).square().sum()

    assert_repairs(model, lambda: loss(model.w, bags), lambda: loss(model.w[1:], bags - 1))


STILL_LIVE = {
    "a zero slope selects nothing": lambda y: (y.sign() + y.floor())[:2],
    "a later result of a scan reads it": lambda y: (y + 1).logcumsumexp(0)[1],
    "a running product that is zero": lambda y: torch.stack([y[0], y[0], y[1]]).cumprod(0)[1],
    "another entry of the matrix reads it": lambda y: (y[0] * (1 - torch.eye(2))).matrix_exp()[0, 0],
    "a bag's weight of zero": lambda y: F.embedding_bag(
        torch.tensor([[0]]), y[:, None], mode="sum", per_sample_weights=y[None, :1]
    ),
}


@pytest.mark.parametrize("use", STILL_LIVE.values(), ids=STILL_LIVE)
def test_an_element_that_a_kept_result_reads_is_not_discarded(use):
    model = Weights([0.0, 1.0, 4.0])
    outcome = Guarded(model, {"repair": {"accept": ["exact"]}}).step(lambda: use(model.w.sqrt()).sum())
    assert outcome.incident.action == "skipped"
