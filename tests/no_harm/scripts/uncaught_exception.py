"""A run that dies in its forward pass, on a last batch of one sample that BatchNorm refuses."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
optimizer = torch.optim.Adamax(model.parameters(), 0.02)
try:
    for x in torch.randn(53, 4).split(4):
        loss = F.mse_loss(model(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())
finally:
    digest(model, optimizer)
