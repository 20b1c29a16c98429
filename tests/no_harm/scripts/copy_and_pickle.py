"""A run that goes on with a deep copy of its model and optimizer, and later with an unpickled one."""

import copy
import pickle

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step, x in enumerate(torch.randn(15, 8, 4)):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
    if step == 1:
        model, optimizer = copy.deepcopy((model, optimizer))
    if step == 8:
        pickled = pickle.dumps((model, optimizer))
        model, optimizer = pickle.loads(pickled)
        print("attributes", sorted(vars(model)), sorted(vars(optimizer)))
digest(model, optimizer)
