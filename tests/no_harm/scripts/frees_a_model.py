"""A script that keeps its first model, and counts on the memory of each later one coming back."""

import gc
import weakref

import torch
from _shared import digest, seed
from torch import nn


def train():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.randn(4, 2, 4):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
    print(loss.item())
    return model, optimizer


seed()
first = train()
for _ in range(2):
    weight = weakref.ref(train()[0].weight)
    gc.collect(), gc.collect()
    print("freed", weight() is None)
digest(*first)
