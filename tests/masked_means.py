"""A small model with masked means, for the tests of the rule Empty."""

import torch
from harness import Weights

APPROXIMATE = {"repair": {"accept": ["exact", "convention", "approximate"]}}


class Case:
    """Four rows of three errors. `none` masks all of them, and `some` the second row."""

    def __init__(self, device="cpu"):
        self.model = Weights([0.5, -1.0, 2.0]).to(device)
        self.model.register_buffer("average", torch.ones((), device=device))
        self.x = (torch.rand(4, 3) + 0.5).to(device)
        self.none = torch.zeros(4, 3, dtype=torch.bool, device=device)
        self.some = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 0]], device=device).float()
        self.labels = torch.tensor([0, 0, 2, 0], device=device)

    w = property(lambda self: self.model.w)
    y = property(lambda self: self.x * self.w)

    def rest(self):
        return (self.y - 1).square().mean()

    def mean(self):
        return (self.y * self.none).sum() / self.none.sum()

    def rows(self, least=0):
        return (self.y * self.some).sum(1) / self.some.sum(1).clamp(min=least)
