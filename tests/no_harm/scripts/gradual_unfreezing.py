"""Fine-tuning from a lazy head, which adds a parameter group, replaces the head and changes dtype mid-run."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU()).requires_grad_(False).eval()
model = nn.Sequential(body, nn.LazyLinear(1))
optimizer = torch.optim.SGD(model[1].parameters(), 0.05)
for step in range(16):
    if step == 4:
        optimizer.add_param_group({"params": body.requires_grad_().train().parameters(), "lr": 0.01})
    if step == 8:
        model[1] = nn.Linear(8, 1)
        optimizer.param_groups[0]["params"] = list(model[1].parameters())
    if step == 12:
        model.double()
    x = torch.randn(8, 4, dtype=body[0].weight.dtype)
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer)
