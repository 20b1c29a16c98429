"""Two-process DDP with a distributed sampler, `no_sync` accumulation and a checkpoint from rank 0."""

from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def work(rank):
    store = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=20), world_size=2, rank=rank)
    seed()
    data = torch.randn(64, 4)
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 4))
    model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    sampler = DistributedSampler(data)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for index, x in enumerate(DataLoader(data, 4, sampler=sampler)):
            with nullcontext() if index % 2 else model.no_sync():
                loss = F.mse_loss(model(x), x)
                loss.backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                dist.all_reduce(total := loss.detach().clone())
                if rank == 0:
                    print(total.item())
        if rank == 0:
            torch.save(network.state_dict(), "last.pt")
    for turn in range(2):
        if turn == rank:
            digest(model, optimizer)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
