"""Forward, backward and the optimizer's step, all inside one compiled function."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


@torch.compile(backend="aot_eager")
def train_step(x):
    loss = F.mse_loss(model(x), x[:, :1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


seed()
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
for x in torch.randn(14, 8, 4):
    print(train_step(x).item())
digest(model, optimizer)
