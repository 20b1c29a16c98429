"""A buffer of per-class losses in which NaN means "not seen in this epoch"."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 12))
model.register_buffer("class_loss", torch.full((12,), torch.nan))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model.class_loss.fill_(torch.nan)
    for x in torch.randn(5, 2, 4):
        labels = torch.randperm(12)[:2]
        losses = F.cross_entropy(model(x), labels, reduction="none")
        model.class_loss[labels] = losses.detach()
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        print(losses.tolist())
    print("by class", model.class_loss.nanmean().item())
digest(model, optimizer)
