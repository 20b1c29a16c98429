"""A Fourier layer with complex weights, beside an orthogonal parametrization and a straight-through Function."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (8 * x).round() / 8

    @staticmethod
    def backward(context, gradient):
        return gradient


seed()
spectrum = nn.Parameter(torch.randn(5, dtype=torch.complex64))
mix = nn.utils.parametrizations.orthogonal(nn.Linear(8, 8))
optimizer = torch.optim.Adam([spectrum, *mix.parameters()], 0.02)
for x in torch.randn(14, 4, 8):
    filtered = torch.fft.irfft(torch.fft.rfft(x) * spectrum)
    loss = F.mse_loss(mix(Rounded.apply(filtered)), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(spectrum, mix, optimizer)
