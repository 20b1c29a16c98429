"""A Muon-style optimizer of the script's own for the matrices, and Adam for the rest, on one backward pass."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


class Orthogonal(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                update = weight.grad.lerp_(velocity.lerp_(weight.grad, 0.1), 0.9).bfloat16()
                update /= update.norm() + 1e-7
                for _ in range(5):
                    update = 1.5 * update - 0.5 * update @ update.T @ update
                weight -= group["lr"] * update


seed()
model = nn.Sequential(nn.Linear(4, 8), nn.RMSNorm(8), nn.GELU(), nn.Linear(8, 4))
optimizers = [
    Orthogonal(p for p in model.parameters() if p.ndim == 2),
    torch.optim.Adam(p for p in model.parameters() if p.ndim == 1),
]
for x in torch.randn(14, 8, 4):
    loss = F.mse_loss(model(x), x)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    print(loss.item())
digest(model, *optimizers)
