"""Four threads that train separate models with no locks, and switch as often as Python allows."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


def train(model, batches):
    optimizer, total = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), 0.0
    for x in batches:
        loss = F.mse_loss(nn.Sequential(model, nn.Tanh())(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    return optimizer, total


seed()
models = [nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)) for _ in range(4)]
torch.optim.SGD(models[0].parameters())  # the first optimizer imports modules, which is best done by one thread
sys.setswitchinterval(1e-6)
with ThreadPoolExecutor(4) as pool:
    optimizers, totals = zip(*pool.map(train, models, torch.randn(4, 60, 8, 4)), strict=True)
print(totals)
digest(*models, *optimizers)
