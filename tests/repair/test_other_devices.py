"""What CUDA and MPS do differently, as far as a CPU can show it."""

import pytest
import torch
import torch.nn.functional as F
from harness import NAN, assert_repairs
from torch import nn

from gradguard.repair import double
from gradguard.repair.mending.kernels import Kernel
from gradguard.state.random_streams import RandomStreams
from gradguard.tensors import Noise

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "is_repeatable"),
    [
        (aten._scaled_dot_product_efficient_attention_backward.default, True),
        (aten._scaled_dot_product_cudnn_attention_backward.default, True),
        (aten._scaled_dot_product_efficient_attention.default, False),
        (aten.native_dropout.default, False),
    ],
)
def test_only_a_kernel_that_draws_is_not_run_twice(op, is_repeatable):
    assert Kernel(op, (), {}, {}, Noise()).is_repeatable == is_repeatable


def test_attention_whose_backward_is_tagged_as_random(monkeypatch):
    tags = aten._scaled_dot_product_efficient_attention_backward.default.tags
    monkeypatch.setattr(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, "_tags", tags)
    model, x = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True), torch.randn(2, 3, 4)
    x[1] = NAN
    assert_repairs(model, lambda: model(x)[0].sin().mean(), lambda: model(x[:1]).sin().mean())


@pytest.mark.parametrize("shapes", [((2, 5, 3), (4, 3)), ((3,), (4, 3)), ((5, 3), (3,))])
def test_the_host_stands_in_for_the_linear_kernel_of_mps(monkeypatch, shapes):
    monkeypatch.setattr(double, "has_double", lambda device: False)
    x, weight = (torch.randn(shape).double().requires_grad_() for shape in shapes)
    bias = torch.zeros(weight.shape[:-1], dtype=torch.float64, requires_grad=True)
    result = F.linear(x, weight) + bias
    cotangent = torch.randn_like(result)
    found = double.run_in_double(aten.linear_backward.default, (x, cotangent, weight, [True] * 3), {})
    for each, expected in zip(found, torch.autograd.grad(result, (x, weight, bias), cotangent), strict=True):
        torch.testing.assert_close(each.view_as(expected), expected)


class ReseedingDevice:
    """Like CUDA, where each `set_rng_state` also reseeds the dropout of recurrent layers."""

    position = reseeds = 0

    def get_rng_state(self, device):
        return torch.tensor(self.position)

    def set_rng_state(self, state, device):
        self.position, self.reseeds = int(state), self.reseeds + 1


def test_a_device_that_drew_nothing_is_reseeded_only_for_a_replay(monkeypatch):
    device = ReseedingDevice()
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    streams = RandomStreams([torch.device("cuda")], ())
    streams.restore()
    assert device.reseeds == 0
    device.position += 4
    streams.restore()
    assert (device.position, device.reseeds) == (0, 1)
    streams.rewind()
    assert device.reseeds == 2
