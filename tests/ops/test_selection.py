import random
from math import cos, inf, nan, sin

import pytest
import torch
from torch.testing import assert_close

from gradguard import ops
from gradguard.ops.selection import where_in_torch

kernel_and_twin = pytest.mark.parametrize("where", [ops.where, where_in_torch])


@kernel_and_twin
def test_sinc(device, outcome, where):
    found = outcome(lambda x: where(x != 0, lambda x: x.sin() / x, 1, x), torch.tensor([0.0, 1]), cotangent=1)
    assert_close(found, [torch.tensor([1, sin(1)]), torch.tensor([0, cos(1) - sin(1)])])


@kernel_and_twin
def test_a_guarded_divide_with_a_broadcast_input(device, outcome, where):
    def divide(s, t):
        return where(t > 1e-6, lambda s, t: s / t, lambda s, t: s, s, t)

    found = outcome(divide, torch.tensor(3.0), torch.tensor([0.0, 2]), cotangent=1)
    assert_close(found, [torch.tensor([3, 1.5]), torch.tensor(1.5), torch.tensor([0, -0.75])])


@kernel_and_twin
def test_random_broadcasts_agree_with_the_double_where(device, outcome, where):
    draw = random.Random(0).choice
    shapes = [(), (1,), (37,), (3, 1), (3, 37), (2, 1, 37)]

    def ours(mask, a, b):
        return where(mask, lambda a, b: (a * mask).sqrt() * b, lambda a, b: b / (a * ~mask), a, b)

    def by_hand(mask, a, b):
        return torch.where(mask, torch.where(mask, a, 1).sqrt() * b, b / torch.where(mask, 1, a))

    for _ in range(60):
        inputs = torch.rand(draw(shapes)) < 0.5, torch.rand(draw(shapes)) + 0.5, torch.randn(draw(shapes))
        assert_close(outcome(ours, *inputs), outcome(by_hand, *inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_selects_are_exact_across_threads(device, outcome, three_threads, dtype):
    inputs = torch.rand(100_003) < 0.5, torch.randn(100_003).to(dtype), torch.randn(100_003).to(dtype)
    found = outcome(lambda mask, a, b: ops.where(mask, lambda a, b: a, lambda a, b: b, a, b), *inputs)
    assert_close(found, outcome(torch.where, *inputs), atol=0, rtol=0)


@kernel_and_twin
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int64, torch.complex64])
def test_constants_promote_as_in_torch(device, where, dtype):
    mask, values = torch.tensor([True, False]), torch.ones(2, dtype=dtype)
    for pair in [
        (values, 2),
        (-inf, values),
        (1, 0.1),
        (1, 2),
        (values, torch.tensor(3.0)),
        (values, torch.ones(3, 1)),
    ]:
        assert_close(where(mask, *pair), torch.where(mask, *pair), atol=0, rtol=0)


@kernel_and_twin
def test_the_dtype_does_not_depend_on_grad_mode(device, where):
    x, scale = torch.ones(3).half(), torch.tensor(2.0, requires_grad=True)
    training = where(x > 0, torch.mul, 0, x, scale)
    with torch.no_grad():
        assert_close(where(x > 0, torch.mul, 0, x, scale), training)


@kernel_and_twin
def test_a_fault_in_the_branch_taken_is_not_hidden(device, outcome, where):
    _, gradient = outcome(lambda x: where(x < 1, torch.sqrt, 0, x), torch.tensor([0, -1, nan]), cotangent=1)
    assert_close(gradient, torch.tensor([inf, nan, 0]), equal_nan=True)


@kernel_and_twin
def test_a_captured_tensor_gets_the_gradient_of_torch_where(device, outcome, where):
    x = torch.tensor([1.0, -2, 4])
    assert outcome(lambda w: where(x > 0, lambda x: w * x, w, x), torch.tensor(1.0), cotangent=1)[1] == 1 + 1 + 4


@kernel_and_twin
def test_higher_derivatives_ignore_the_branch_not_taken(device, where):
    x = torch.tensor([0.0, -1, 4], requires_grad=True)
    derivative = where(x > 0, torch.sqrt, lambda x: x**3, x)
    for expected in ([0, 3, 1 / 4], [0, -6, -1 / 32], [6, 6, 3 / 256]):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
        assert_close(derivative, torch.tensor(expected))


def test_wrong_arguments_are_named():
    mask, x = torch.ones(3, dtype=torch.bool), torch.ones(3)
    with pytest.raises(TypeError, match=r"bool condition, got torch\.float32"):
        ops.where(x, 1, 0)
    with pytest.raises(TypeError, match="number, tensor or function, got str"):
        ops.where(mask, "sqrt", 0, x)
    with pytest.raises(TypeError, match="each input to be a tensor, got int"):
        ops.where(mask, torch.sqrt, 0, 2)
    with pytest.raises(ValueError, match=r"shapes that broadcast, got \[\(3,\), \(2,\)\]"):
        ops.where(mask, torch.sqrt, 0, x[:2])
    with pytest.raises(ValueError, match="input on meta"):
        ops.where(mask, torch.sqrt, 0, x.to("meta"))
