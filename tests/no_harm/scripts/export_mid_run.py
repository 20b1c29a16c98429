"""A run that captures its model with `torch.export` and `torch.fx` between steps."""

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
    if step in (0, 7):
        model.eval()
        for captured in (torch.export.export(model, (x,), strict=step > 0).module(), torch.fx.symbolic_trace(model)):
            print("captured", len(captured.graph.nodes), captured(x).sum().item())
        model.train()
digest(model, optimizer)
