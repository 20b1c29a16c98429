"""Gradient descent by hand on bare tensors, with no optimizer and no module."""

import torch
from _shared import digest, seed

seed()
x = torch.linspace(-2, 2, 30)
powers = x[:, None] ** torch.arange(4)
coefficients = torch.randn(4, requires_grad=True)
for _ in range(14):
    loss = (powers @ coefficients - x.sin()).square().mean()
    loss.backward()
    with torch.no_grad():
        coefficients -= 0.02 * coefficients.grad
    coefficients.grad.zero_()
    print(loss.item())
digest(coefficients)
