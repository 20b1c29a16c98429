"""A search over learning rates in a thread pool, whose LBFGS steps overlap in time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


def trial(model, rate):
    optimizer = torch.optim.LBFGS(model.parameters(), rate, max_iter=1)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x[:, :1])
        together.wait()  # makes the overlap certain
        loss.backward()
        return loss

    return optimizer, [optimizer.step(closure).item() for _ in range(14)]


seed()
x, together = torch.randn(16, 4), threading.Barrier(2, timeout=20)
models = [nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)) for _ in range(2)]
with ThreadPoolExecutor(2) as pool:
    optimizers, losses = zip(*pool.map(trial, models, (0.05, 0.1)), strict=True)
print(losses)
digest(*models, *optimizers)
