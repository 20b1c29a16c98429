"""Federated rounds in which each client trains the shared model on a new thread, one after the other."""

import threading

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


def client(batches):
    for x in batches:
        loss = F.mse_loss(model(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())


seed()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for batches in torch.randn(4, 4, 8, 4):
    thread = threading.Thread(target=client, args=(batches,))
    thread.start()
    thread.join()
client(torch.randn(2, 8, 4))  # the server's own data
digest(model, optimizer)
