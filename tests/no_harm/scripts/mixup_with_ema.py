"""A timm-style recipe: mixup from NumPy, channels last, bfloat16 autocast and a moving average of the whole state."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
model.to(memory_format=torch.channels_last)
average = copy.deepcopy(model).eval()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=14)
for _ in range(14):
    x, y = torch.randn(6, 3, 5, 5), F.one_hot(torch.randint(4, (6,)), 4).float()
    share = float(np.random.beta(0.8, 0.8)) if random.random() < 0.7 else 0.0
    x, y = x.lerp(x.flip(0), share), y.lerp(y.flip(0), share)
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(x.to(memory_format=torch.channels_last)), y, label_smoothing=0.1)
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    optimizer.step()
    scheduler.step()
    for slow, fast in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        slow.copy_(0.9 * slow + 0.1 * fast)
    print(loss.item())
digest(model, average, optimizer)
