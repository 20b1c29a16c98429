"""A run that saves its model with `torch.jit.trace` and `torch.jit.script` between steps, and loads it back."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step, x in enumerate(torch.randn(14, 8, 4)):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
    if step in (1, 8):
        model.eval()
        for frozen in (torch.jit.trace(model, x), torch.jit.script(model)):
            frozen.save("model.pt")
            print("saved", torch.jit.load("model.pt")(x).sum().item())
        model.train()
digest(model, optimizer)
