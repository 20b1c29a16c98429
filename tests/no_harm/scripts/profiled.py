"""A loop under the profiler's schedule, which counts the matrix products that it saw."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule


def count(profiler):
    print("products", sum(event.name in ("aten::mm", "aten::addmm") for event in profiler.events()))


seed()
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
plan = schedule(wait=1, warmup=1, active=3, repeat=2)
with profile(activities=[ProfilerActivity.CPU], schedule=plan, on_trace_ready=count, record_shapes=True) as profiler:
    for x in torch.randn(14, 8, 4):
        loss = F.mse_loss(model(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())
        profiler.step()
digest(model, optimizer)
