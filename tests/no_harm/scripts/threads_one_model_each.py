"""Two threads that each train a model of their own at the same time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


def train(model, optimizer, batches):
    losses = []
    for x in batches:
        loss = F.mse_loss(model(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        together.wait()
        optimizer.step()
        losses.append(loss.item())
    return losses


seed()
together = threading.Barrier(2, timeout=20)
models = [nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)) for _ in range(2)]
optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
with ThreadPoolExecutor(2) as pool:
    for losses in pool.map(train, models, optimizers, torch.randn(2, 30, 8, 4)):
        print(losses)
digest(*models, *optimizers)
