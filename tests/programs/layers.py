"""Healthy layers between a program's input and its features."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from programs.terms import WIDTH


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return gradient * gate * (1 + x * (1 - gate))


class Recompute(torch.autograd.Function):
    """Runs a block again in backward, and calls backward inside, as reversible networks do."""

    @staticmethod
    def forward(ctx, x, block):
        ctx.x = x.detach()
        ctx.block = block
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.clone().requires_grad_()
        with torch.enable_grad():
            ctx.block(x).backward(gradient)
        return x.grad, None


class Reverse(torch.autograd.Function):
    """Changes the gradient and leaves the loss alone."""

    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class ResidualDropout(nn.Dropout):
    """Plain dropout would pin a feature at zero now and then, and so make or cure a fault by chance."""

    def forward(self, x):
        return x + super().forward(x)


class OwnActivation(nn.Module):
    def forward(self, x):
        return Swish.apply(x)


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + Recompute.apply(x, self.block)


class Checkpointed(Recomputed):
    def forward(self, x):
        return x + checkpoint(self.block, x, use_reentrant=False)


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "dropout": ResidualDropout,
    "own Function": OwnActivation,
    "recomputed block": Recomputed,
    "checkpointed block": Checkpointed,
}


def draw_layers(random):
    return random.sample(list(LAYERS), random.choice([0, 0, 0, 1, 1, 1, 2]))
