"""The rule Empty in two real gloo processes, under DDP with accumulation. Only the second rank's mask is empty."""

import math
import multiprocessing

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from gradguard import GuardedOptimizer

EMPTY_AT = {(1, 0), (2, 1)}
"""Steps, each with a batch of its window."""


class Net(nn.Linear):
    def forward(self, x, mask, least):
        errors = super().forward(x).square().sum(1)
        return errors.mean() + (errors * mask).sum() / mask.sum().clamp(min=least)


def damped(loss):
    """Takes another branch with 0 than with NaN."""
    return loss / 10 if float(loss.detach()) > 0 else loss


def exchanged(loss):
    """With 0, the rank that has the empty mask makes a collective of its own."""
    if math.isfinite(loss.item()):
        dist.all_reduce(torch.zeros(1))
    return loss


def raising(loss):
    if math.isfinite(loss.item()):
        raise ZeroDivisionError
    return loss


def train(rank, guarded, twist=None, without=(), **options):
    """`twist` changes the loss of the last empty batch. The steps in `without` are left out."""
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(3, 2), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = GuardedOptimizer(optimizer, model) if guarded else optimizer
    torch.manual_seed(rank)
    for step, window in enumerate(torch.randn(4, 2, 5, 3)):

        def closure(step=step, window=window):
            def batch(index):
                mask = torch.full((5,), not (rank and (step, index) in EMPTY_AT))
                loss = model(window[index], mask, int(not guarded)) / 2
                loss = twist(loss) if twist and rank and (step, index) == max(EMPTY_AT) else loss
                loss.backward()
                return loss.detach()

            optimizer.zero_grad()
            with model.no_sync():
                first = batch(0)
            return first + batch(1)

        if step not in without:
            optimizer.step(closure)
    return model.state_dict(), getattr(optimizer, "incidents", ())


def check(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for options in ({}, {"find_unused_parameters": True}):
        weights, incidents = train(rank, guarded=True, **options)
        assert_close(weights, train(rank, guarded=False, **options)[0])
        assert [(each.step, each.fidelity, each.rank) for each in incidents] == [(1, "convention", 1)]
    expected = train(rank, guarded=False, without=[2])[0]
    codes = {
        damped: "empty_mean_steers_step",
        exchanged: "empty_mean_zero_splits_ranks",
        raising: "empty_mean_zero_raises",
    }
    for twist, code in codes.items():
        # With this option even a trial reduces the gradients, so a rank that strays does the most harm.
        weights, incidents = train(rank, guarded=True, twist=twist, find_unused_parameters=True)
        assert [each.action for each in incidents] == ["repaired", "skipped"]
        assert code in incidents[1].reason_codes, incidents[1].reason
        assert_close(weights, expected)
    dist.destroy_process_group()


def test_one_rank_has_an_empty_mask(tmp_path):
    ranks = [multiprocessing.get_context("spawn").Process(target=check, args=(rank, tmp_path)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(300)
        each.kill()
    assert [each.exitcode for each in ranks] == [0, 0]
