"""Quantization-aware training whose observers, with buffers that begin as infinities, are off for the first steps."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.ao import quantization

seed()
model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1), quantization.DeQuantStub())
model.qconfig = quantization.get_default_qat_qconfig("x86")
quantization.prepare_qat(model, inplace=True)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step, x in enumerate(torch.randn(16, 8, 4)):
    model.apply(quantization.enable_observer if 4 <= step < 12 else quantization.disable_observer)
    model.apply(quantization.enable_fake_quant if step >= 4 else quantization.disable_fake_quant)
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer)
