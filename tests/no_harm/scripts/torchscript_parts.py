"""A model with a scripted block, a traced block and a scripted activation."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


@torch.jit.script
def soft_gate(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.7 * x)


seed()
scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
traced = torch.jit.trace(nn.Linear(8, 8), torch.ones(1, 8))
model = nn.Sequential(scripted, traced, nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for x in torch.randn(14, 8, 4):
    loss = F.mse_loss(soft_gate(model(x)), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer)
