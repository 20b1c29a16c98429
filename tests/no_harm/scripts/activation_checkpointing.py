"""Residual blocks with dropout and batch statistics that are recomputed in backward, in both ways."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.utils.checkpoint import checkpoint


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Dropout(0.2)) for _ in range(2)
        )

    def forward(self, x):
        x = self.stem(x)
        for block, reentrant in zip(self.blocks, (True, False), strict=True):
            x = x + checkpoint(block, x, use_reentrant=reentrant)
        return self.head(x)


seed()
model = Tower()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for x in torch.randn(14, 8, 4):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer)
