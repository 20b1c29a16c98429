"""A learner whose batches come from an actor thread, which builds and runs new modules in the meantime."""

import copy
import queue
import threading

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


def act(network, observations):
    for x in observations:
        policy = nn.Sequential(copy.deepcopy(network), nn.Tanh())
        with torch.no_grad():
            experience.put((x, policy(x)))


seed()
experience = queue.Queue(maxsize=1)
model, behaviour = (nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)) for _ in range(2))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
threading.Thread(target=act, args=(behaviour, torch.randn(30, 8, 4)), daemon=True).start()
for _ in range(30):
    x, y = experience.get(timeout=20)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(model, optimizer)
