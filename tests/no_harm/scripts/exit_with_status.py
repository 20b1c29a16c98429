"""A job that leaves through `sys.exit(3)` to be queued again, and reports from an exit handler."""

import atexit
import itertools
import sys

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Linear(4, 1)
optimizer = torch.optim.NAdam(model.parameters(), 0.05)
atexit.register(digest, model, optimizer)
for step in itertools.count():
    x = torch.randn(8, 4)
    loss = F.l1_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    if step == 13:
        sys.exit(3)
    optimizer.step()
    print(loss.item())
