"""A loss with one fault for each use that a checkpoint records of a site.

The stored sample holds a hash of each of these lines and their numbers, so none may change or move.
"""

import torch


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


def safe_root(x):
    return torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), 0)


def planted(y, x):
    scores = y.masked_fill(x == 0, -torch.inf)
    return (scores[0] * y[0, 0].exp()).softmax(-1)[1]


def planted_by_hand(y, x):
    return (y[0] * y[0, 0].exp()).masked_fill(x[0] == 0, -torch.inf).softmax(-1)[1]


def dropped(w, x):
    return (w - w.detach() + x).sqrt().sum()


FAULTS = {
    "mend": lambda w, x: (w * x).log()[x > 0].sum(),
    "immaterial": lambda w, x: (w * x).square().sum(-1).sqrt().sum(),
    "mask_products": lambda w, x: ((w - x / x * 2).square() * (x > 0)).sum(),
    "watch": lambda w, x: planted(w * x, x),
    "dropped": dropped,
    "registered": lambda w, x: Root.apply(w * x).sum(),
}
BY_HAND = {
    "mend": lambda w, x: (w * x)[x > 0].log().sum(),
    "immaterial": lambda w, x: torch.linalg.vector_norm(w * x, dim=-1).sum(),
    "mask_products": lambda w, x: (w - x / x * 2)[x > 0].square().sum(),
    "watch": lambda w, x: planted_by_hand(w * x, x),
    "dropped": lambda w, x: (w - w.detach() + x)[x > 0].sqrt().sum(),
    "registered": lambda w, x: (w * x)[x > 0].sqrt().sum(),
}
