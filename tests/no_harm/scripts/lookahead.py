"""A Lookahead wrapper that subclasses Optimizer without calling its `__init__`, and shares the inner groups."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.calls = inner, 0
        self.param_groups, self.defaults, self.state = inner.param_groups, inner.defaults, inner.state
        self.anchors = {weight: weight.detach().clone() for weight in inner.param_groups[0]["params"]}

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step(closure)
        self.calls += 1
        if self.calls % 4 == 0:
            for weight, anchor in self.anchors.items():
                weight.data.copy_(anchor.lerp_(weight.data, 0.5))


seed()
model = nn.Sequential(nn.Linear(4, 8), nn.Mish(), nn.Linear(8, 1))
optimizer = Lookahead(torch.optim.RAdam(model.parameters(), 0.02))
for x in torch.randn(14, 8, 4):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), x[:, :1])
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer.inner)
