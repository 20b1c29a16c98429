"""DP-SGD with `torch.func`: per-sample gradients are clipped, noised and assigned, with no `backward`."""

import torch
from _shared import digest, seed
from torch import nn
from torch.func import functional_call, grad_and_value, vmap


def sample_loss(weights, x):
    return (functional_call(model, weights, x)[0] - x[0]).square()


seed()
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(14, 8, 4):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradients, losses = vmap(grad_and_value(sample_loss), in_dims=(None, 0))(weights, x)
    shrink = 1 / torch.cat([each.flatten(1) for each in gradients.values()], 1).norm(dim=1).clamp(min=1)
    for name, weight in model.named_parameters():
        weight.grad = (torch.tensordot(shrink, gradients[name], 1) + 0.1 * torch.randn_like(weight)) / len(x)
    optimizer.step()
    print(losses.mean().item())
digest(model, optimizer)
