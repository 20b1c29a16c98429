"""A nanoGPT-style loop: tied weights, decay groups, a rate set by hand, accumulation, clipping and evaluation."""

import math

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
text = torch.randint(11, (400,))
embed, head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
head.weight = embed.weight
block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
model = nn.ModuleList([embed, block, head])
matrices = [p for p in model.parameters() if p.ndim > 1]
vectors = [p for p in model.parameters() if p.ndim == 1]
optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], fused=True)


def next_token_loss():
    rows = text[torch.randint(390, (4, 1)) + torch.arange(7)]
    hidden = block(embed(rows[:, :-1]), nn.Transformer.generate_square_subsequent_mask(6), is_causal=True)
    return F.cross_entropy(head(hidden).transpose(1, 2), rows[:, 1:])


for step in range(14):
    for group in optimizer.param_groups:
        group["lr"] = 0.01 * min((step + 1) / 3, math.cos(step / 10))
    if step % 5 == 0:
        model.eval()
        with torch.no_grad():
            print("validation", next_token_loss().item())
        model.train()
    for _ in range(3):
        loss = next_token_loss() / 3
        loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item(), norm.item())
digest(model, optimizer)
