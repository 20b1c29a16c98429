"""MoCo-style contrast: a key encoder whose weights are rebound through `.data`, and a queue in a buffer."""

import copy

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("bank", F.normalize(torch.randn(24, 4)))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data = slow.data.lerp(fast.data, 0.05)
        queries, keys = (F.normalize(net(x + 0.1 * torch.randn_like(x))) for net in (self.student, self.teacher))
        scores = queries @ torch.cat([keys, self.bank]).T / 0.2
        self.bank[(self.seen + torch.arange(len(x))) % 24] = keys
        self.seen += len(x)
        return F.cross_entropy(scores, torch.arange(len(x)))


seed()
model = Contrast()
optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
for x in torch.randn(14, 6, 5):
    loss = model(x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer)
