"""A run that saves everything after each epoch, and goes on with new objects loaded from that file."""

from pathlib import Path

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn

seed()
file = Path("last.pt")
for _ in range(3):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, amsgrad=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if file.exists():
        saved = torch.load(file, weights_only=True)
        torch.set_rng_state(saved["random"])
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for x in torch.randn(5, 8, 4):
        loss = F.mse_loss(model(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        print(loss.item())
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"random": torch.get_rng_state()}, file)
digest(model, optimizer, scheduler)
