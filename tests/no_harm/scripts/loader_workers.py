"""A dataset that draws its augmentations in two loader workers, which are started anew for each epoch."""

import random

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __len__(self):
        return 28

    def __getitem__(self, index):
        return {"x": torch.randn(4) + random.random(), "y": index % 2}


if __name__ == "__main__":
    seed()
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(2):
        for batch in DataLoader(Noisy(), 4, shuffle=True, num_workers=2):
            loss = F.cross_entropy(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(loss.item())
    digest(model, optimizer)
