"""A best score that starts at infinity as an attribute, a plateau schedule, and best weights loaded back."""

import copy
import math

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
model.best, model.scores = math.inf, []
optimizer = torch.optim.Adam(model.parameters(), 0.2)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
held_out = torch.randn(16, 4)
for step, x in enumerate(torch.randn(24, 8, 4)):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
    if step % 3 == 2:
        model.scores.append(F.mse_loss(model.eval()(held_out), held_out[:, :1]).item())
        scheduler.step(model.scores[-1])
        if model.scores[-1] < model.best:
            model.best, kept = model.scores[-1], copy.deepcopy(model.state_dict())
        model.train().load_state_dict(kept)
digest(model, optimizer, scheduler)
