"""An eager model whose optimizer steps inside a compiled function."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01))


@torch.compile(backend="aot_eager")
def update():
    optimizer.step()


for x in torch.randn(14, 8, 4):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    update()
    print(loss.item())
digest(model, optimizer)
