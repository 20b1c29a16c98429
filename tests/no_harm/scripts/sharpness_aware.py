"""SAM by hand: climb along the gradient, take a second one there, come back and step."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
weights = list(model.parameters())
optimizer = torch.optim.SGD(weights, 0.05, momentum=0.9)
for x in torch.randn(14, 8, 4):
    model[1].momentum = 0.1
    loss = F.mse_loss(model(x), x[:, :1])
    loss.backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in weights])
    homes = [weight.data for weight in weights]
    for weight in weights:
        weight.data = weight.data + 0.05 * weight.grad / norm
    optimizer.zero_grad()
    model[1].momentum = 0.0
    F.mse_loss(model(x), x[:, :1]).backward()
    for weight, home in zip(weights, homes, strict=True):
        weight.data = home
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
digest(model, optimizer)
