"""Two-process DDP in which rank 0 alone fits a linear probe, with its own optimizer, between epochs."""

from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn


def fit(model, optimizer, batches):
    losses = []
    for x in batches:
        loss = F.mse_loss(model(x), x.flip(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def work(rank):
    store = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=20), world_size=2, rank=rank)
    seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        losses = fit(model, optimizer, torch.randn(4, 8, 4))
        if rank == 0:
            probe, features = nn.Linear(4, 4), model.module(torch.randn(3, 8, 4)).detach()
            print(losses, fit(probe, torch.optim.SGD(probe.parameters(), 0.1), features))
        dist.barrier()
    for turn in range(2):
        if turn == rank:
            digest(model, optimizer)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
