"""Trains on two processes with bad samples on rank 1, beside the run filtered by hand. Saves what each rank saw."""

import warnings
from datetime import timedelta

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from gradguard import GradGuard

PARTIAL = {"repair": {"accept": ["exact", "convention", "partial"]}}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
TIMEOUT, SIZE, BATCH = timedelta(seconds=60), 48, 6


class Task(L.LightningModule):
    def __init__(self, by_hand):
        super().__init__()
        torch.manual_seed(0)
        self.by_hand = by_hand
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))

    def training_step(self, batch):
        x, y = (each[batch[0].isfinite().all(1)] if self.by_hand else each for each in batch)
        loss = self.loss(self.net(x), y)
        self.log("loss", loss, sync_dist=True)
        return loss

    def loss(self, out, y):
        return F.mse_loss(out, y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Sharded(Task):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class SharesNegatives(Task):
    def loss(self, out, y):
        return F.cross_entropy(out @ torch.cat(all_gather(y)).T, torch.arange(len(y)) + len(y) * self.global_rank)


def weights_after(task, loader, *callbacks, accumulate):
    strategy = DDPStrategy(timeout=TIMEOUT)
    if isinstance(task, Sharded):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, timeout=TIMEOUT)
    options = {"strategy": strategy, "devices": 2, "accelerator": "cpu", "accumulate_grad_batches": accumulate}
    L.Trainer(callbacks=list(callbacks), max_epochs=1, **options, **QUIET).fit(task, loader)
    return [each.full_tensor() if isinstance(task, Sharded) else each for each in map(torch.detach, task.parameters())]


def scenario(kind=Task, policy=PARTIAL, shuffle=False, accumulate=1, places=((1, 1), (1, 14), (1, 15))):
    """`places` are those of the bad samples: a rank, and a position in its epoch."""
    x, y = torch.randn(SIZE, 5, generator=torch.Generator().manual_seed(1)).split([3, 2], 1)
    bad = [list(DistributedSampler(x, 2, rank, shuffle))[position] for rank, position in places]
    x[bad, 0] = torch.nan
    sampler = None if shuffle else DistributedSampler(x, shuffle=False)  # the one that Lightning adds does shuffle
    loader, guard = DataLoader(TensorDataset(x, y), BATCH, sampler=sampler), GradGuard(policy)
    guarded = weights_after(kind(False), loader, guard, accumulate=accumulate)
    by_hand = weights_after(kind(True), loader, accumulate=accumulate) if kind is not SharesNegatives else None
    return {"guarded": guarded, "by hand": by_hand, "incidents": guard.incidents, "bad": bad}


SCENARIOS = {
    "shuffled": {"shuffle": True},  # first, since the other's sampler needs the process group
    "in order": {},
    "accumulating": {"accumulate": 2},
    "sharded": {"kind": Sharded},
    "both ranks": {"shuffle": True, "places": ((0, 2), (1, 1), (0, 13), (1, 14))},
    "default policy": {"policy": None},
    "shared negatives": {"kind": SharesNegatives, "places": ((0, 2), (1, 1))},
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seen = {name: scenario(**options) for name, options in SCENARIOS.items()}
    torch.save(seen, f"rank {dist.get_rank()}.pt")
