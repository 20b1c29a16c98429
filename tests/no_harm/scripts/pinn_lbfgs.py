"""A physics-informed network in float64: Adam first, then LBFGS with a line search and a counting closure."""

import torch
from _shared import digest, seed
from torch import nn


def closure():
    optimizer.zero_grad()
    u = model(t)
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    loss = (slope + u).square().mean() + (u[0, 0] - 1).square()
    loss.backward()
    history.append(loss.item())
    return loss


seed()
torch.set_default_dtype(torch.float64)
model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
t, history = torch.linspace(0, 2, 16)[:, None].requires_grad_(), []
adam = torch.optim.Adam(model.parameters(), 0.01)
lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
for optimizer in (adam, lbfgs):
    for _ in range(8):
        print(optimizer.step(closure).item(), len(history))
digest(model, adam, lbfgs, t.grad)
