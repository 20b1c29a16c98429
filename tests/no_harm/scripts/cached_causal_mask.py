"""Attention that builds a -inf mask on first use, keeps it in a buffer, and rebuilds it for longer inputs."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)
        self.register_buffer("mask", torch.zeros(0, 0), persistent=False)

    def forward(self, x):
        length = x.shape[1]
        if len(self.mask) < length:
            self.mask = torch.full((length, length), -torch.inf).triu(1)
        q, k, v = self.project(x).chunk(3, dim=-1)
        return (q @ k.mT / 2 + self.mask[:length, :length]).softmax(-1) @ v


seed()
model = Attention()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step in range(15):
    x = torch.randn(2, 3 + step // 4, 4)
    loss = F.mse_loss(model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer)
