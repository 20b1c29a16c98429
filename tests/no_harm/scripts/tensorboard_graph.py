"""A run that writes scalars and histograms to TensorBoard, and its graph before and after the first step."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.utils.tensorboard import SummaryWriter

seed()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
writer = SummaryWriter("runs")
writer.add_graph(model, torch.randn(8, 4))
for step, x in enumerate(torch.randn(14, 8, 4)):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
    writer.add_scalar("loss", loss.item(), step)
    writer.add_histogram("gradient", model[0].weight.grad, step)
    if step == 0:
        writer.add_graph(model, x)
writer.close()
digest(model, optimizer)
