"""A model that tracks its range in buffers, which the loop resets to infinities after each epoch."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model.register_buffer("lowest", torch.tensor(torch.inf))
model.register_buffer("highest", torch.tensor(-torch.inf))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(3):
    for x in torch.randn(5, 8, 4):
        output = model(x)
        loss = F.mse_loss(output, x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        model.lowest.clamp_(max=output.min().item())
        model.highest.clamp_(min=output.max().item())
        print(loss.item())
    print("range", model.lowest.item(), model.highest.item())
    model.lowest.fill_(torch.inf)
    model.highest.fill_(-torch.inf)
digest(model, optimizer)
