"""Stochastic weight averaging, with its own schedule and a last pass that renews the batch statistics."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.optim import swa_utils

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
average, scheduler = swa_utils.AveragedModel(model), swa_utils.SWALR(optimizer, 0.02, anneal_epochs=2)
batches = list(torch.randn(4, 8, 4))
for epoch in range(4):
    for x in batches:
        optimizer.zero_grad()
        loss = F.huber_loss(model(x), x[:, :1])
        loss.backward()
        optimizer.step()
        print(loss.item())
    if epoch:
        average.update_parameters(model)
        scheduler.step()
swa_utils.update_bn(batches, average)
digest(model, average, optimizer)
