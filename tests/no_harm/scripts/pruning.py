"""Iterative magnitude pruning, which swaps weights for masked ones between steps and then makes that final."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.nn.utils import prune

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
targets = [(model[0], "weight"), (model[2], "weight")]
for step, x in enumerate(torch.randn(16, 8, 4)):
    if step in (4, 8):
        prune.global_unstructured(targets, prune.L1Unstructured, amount=0.3)
    if step == 12:
        for layer, name in targets:
            prune.remove(layer, name)
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer)
