"""MAML: an inner step that keeps its graph, through `functional_call`, and an outer Adam."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.func import functional_call

seed()
model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(12):
    optimizer.zero_grad()
    for phase in torch.rand(3):
        support, query = torch.randn(2, 5, 1)
        weights = dict(model.named_parameters())
        inner = F.mse_loss(model(support), (support + phase).sin())
        slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        adapted = {name: weights[name] - 0.1 * slope for name, slope in zip(weights, slopes, strict=True)}
        loss = F.mse_loss(functional_call(model, adapted, query), (query + phase).sin())
        loss.backward()
        print(loss.item())
    optimizer.step()
digest(model, optimizer)
