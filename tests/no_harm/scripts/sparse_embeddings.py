"""A recommender with sparse gradients: SparseAdam for the users, Adagrad for the items."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
users = nn.Embedding(30, 4, sparse=True, max_norm=2.0)
items = nn.EmbeddingBag(40, 4, sparse=True)
optimizers = [torch.optim.SparseAdam(users.parameters(), 0.05), torch.optim.Adagrad(items.parameters(), 0.05)]
for _ in range(14):
    who, liked, other = torch.randint(30, (12,)), torch.randint(40, (12, 3)), torch.randint(40, (12, 3))
    loss = -F.logsigmoid((users(who) * (items(liked) - items(other))).sum(1)).mean()
    loss.backward()
    print(loss.item(), users.weight.grad.is_coalesced())
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
digest(users, items, *optimizers)
