"""Hold a gradient in a narrow type to the same one in float64."""

import torch

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def assert_near(gradient, expected, share):
    assert gradient is not None
    gap = (gradient.cpu().double() - expected.cpu().double()).norm()
    assert gap <= share * expected.cpu().double().norm(), (gradient, expected)


def in_double(loss, w):
    w = w.detach().cpu().double().requires_grad_()
    return torch.autograd.grad(loss(w), w)[0]
