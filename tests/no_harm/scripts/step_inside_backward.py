"""One optimizer for each weight, which steps from a hook as soon as that weight has its gradient."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


def apply_gradient(weight):
    optimizers[weight].step()
    weight.grad = None


seed()
model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
optimizers = {}
for weight in model.parameters():
    optimizers[weight] = torch.optim.Adam([weight], 0.01)
    weight.register_post_accumulate_grad_hook(apply_gradient)
for x in torch.randn(14, 8, 4):
    loss = F.mse_loss(model(x), x[:, :1])
    loss.backward()
    print(loss.item())
digest(model, *optimizers.values())
