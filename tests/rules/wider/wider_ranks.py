"""Two gloo processes, of which only the second has batches that overflow. Each asserts for itself."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradguard import GuardedOptimizer


def partition(logits):
    return logits.exp().sum(1).log().mean()


def train(rank, loss_of, guarded, spread=DistributedDataParallel):
    torch.manual_seed(0)
    model = spread(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)))
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = GuardedOptimizer(inner, model) if guarded else inner
    torch.manual_seed(rank)
    for offset in (0, 100, 0, 100):

        def closure(x=torch.randn(6, 4), offset=offset):  # noqa: B008
            optimizer.zero_grad()
            dist.all_reduce(count := torch.full((), float(len(x))))
            (loss := loss_of(model(x) + offset * rank) / count).backward()
            return loss

        optimizer.step(closure)
    return model.state_dict(), optimizer


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    expected, _ = train(rank, lambda logits: logits.logsumexp(1).mean(), guarded=False)
    state, optimizer = train(rank, partition, guarded=True)
    torch.testing.assert_close(state, expected)
    assert [(each.step, each.action, each.rank) for each in optimizer.incidents] == [(1, "repaired", 1)]
    assert [(each.site.op, each.mended_steps) for each in optimizer.swaps] == [("partition", 2)]
    _, optimizer = train(rank, partition, guarded=True, spread=fully_shard)
    seen = [(incident.action, "not_widened_under_fsdp" in incident.reason_codes) for incident in optimizer.incidents]
    assert seen == [("skipped", True)] * 2
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # its slow imports are then shared
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")
