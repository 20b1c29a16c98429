"""A model that is compiled as one graph, and that must not be compiled a second time."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
model = torch.compile(network, backend="aot_eager", fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for x in torch.randn(14, 8, 4):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
    torch.compiler.set_stance("fail_on_recompile")
digest(model, optimizer)
