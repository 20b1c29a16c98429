"""Splatting-style fitting of bare parameters, which are replaced by longer ones along with Adam's moments."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
target = torch.randn(40, 2)
points = nn.Parameter(torch.randn(4, 2))
optimizer = torch.optim.Adam([{"params": [points], "name": "points"}], 0.05, eps=1e-15)
for step in range(16):
    loss = torch.cdist(target, points).amin(1).mean()
    loss.backward()
    if step % 5 == 4:
        state = optimizer.state.pop(points)
        for moment in ("exp_avg", "exp_avg_sq"):
            state[moment] = F.pad(state[moment], (0, 0, 0, 2))
        busiest = points[points.grad.norm(dim=1).topk(2).indices]
        points = nn.Parameter(torch.cat([points, busiest + 0.1 * torch.randn(2, 2)]).detach())
        optimizer.param_groups[0]["params"], optimizer.state[points] = [points], state
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item(), len(points))
digest(points, optimizer)
