"""A router that masks with -inf, and experts that get no gradient on the steps where none picks them."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
router, experts = nn.Linear(4, 8), nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
model = nn.ModuleList([router, experts])
optimizer = torch.optim.Adafactor(model.parameters())
for x in torch.randn(14, 2, 4):
    scores = router(x)
    best, chosen = scores.topk(2)
    gates = torch.full_like(scores, -torch.inf).scatter(1, chosen, best).softmax(1)
    output = sum(gates[:, [index]] * experts[index](x) for index in chosen.unique().tolist())
    loss = F.mse_loss(output, x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), sum(weight.grad is None for weight in model.parameters()))
digest(model, optimizer)
