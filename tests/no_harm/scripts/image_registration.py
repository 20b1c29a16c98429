"""A spatial transformer: `affine_grid` and `grid_sample` under a pose that Rprop moves."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
image = F.interpolate(torch.rand(1, 2, 4, 4), size=12, mode="bicubic").requires_grad_()
target = image.detach().roll(1, dims=3)
pose = nn.Parameter(torch.eye(2, 3)[None] + 0.02 * torch.randn(1, 2, 3))
optimizer = torch.optim.Rprop([pose, image], 0.01)
for _ in range(14):
    grid = F.affine_grid(pose, target.shape, align_corners=False)
    loss = F.mse_loss(F.grid_sample(image, grid, padding_mode="border", align_corners=False), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
digest(pose, image, optimizer)
