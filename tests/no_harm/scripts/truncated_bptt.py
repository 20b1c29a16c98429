"""An LSTM language model that carries a detached hidden state from one chunk to the next."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
model = nn.ModuleDict({"embed": nn.Embedding(9, 6), "lstm": nn.LSTM(6, 6, 2, dropout=0.2), "head": nn.Linear(6, 9)})
optimizer = torch.optim.ASGD(model.parameters(), 0.5, t0=4)
stream, hidden = torch.randint(9, (71, 3)), None
for start in range(0, 70, 5):
    output, hidden = model.lstm(model.embed(stream[start : start + 5]), hidden)
    loss = F.cross_entropy(model.head(output).flatten(0, 1), stream[start + 1 : start + 6].flatten())
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.1)
    optimizer.step()
    hidden = tuple(part.detach() for part in hidden)
    print(loss.item())
digest(model, optimizer, *hidden)
