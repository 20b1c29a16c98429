"""Cross-validation with a new model for each fold, which checks that the last one's memory is freed."""

import gc
import weakref

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


def fit(training, held_out):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for x in [*training, *training]:
        loss = F.mse_loss(model(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())
    print("held out", F.mse_loss(model.eval()(held_out), held_out[:, :1]).item())
    digest(model, optimizer)
    return weakref.ref(model[0].weight)


seed()
folds = torch.randn(4, 8, 4)
weights = [fit(folds[torch.arange(4) != fold], folds[fold]) for fold in range(4)]
gc.collect()
print("earlier folds freed", [weight() is None for weight in weights[:-1]])
digest()
