"""Float16 autocast with a GradScaler whose scale grows, and clipping after `unscale_`."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=4)
for x in torch.randn(14, 8, 4):
    with torch.autocast("cpu", torch.float16):
        loss = F.mse_loss(model(x), x[:, :1])
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(loss.item(), norm.item(), scaler.get_scale())
digest(model, optimizer, scaler)
