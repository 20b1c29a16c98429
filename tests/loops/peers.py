"""Two ranks that share their gradients by themselves, or not at all, each with one bad batch on the second."""

import datetime
import gc
import itertools
import os
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from gradguard import GuardedOptimizer, ranks

ranks._PATIENCE = 2


def share(weights):
    for weight in weights:
        dist.all_reduce(weight.grad)


class Sharing(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure and closure()
        share(self.param_groups[0]["params"])
        super().step()
        return loss


def trained(batches, sharer, has_closure, is_wrapped):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = (Sharing if sharer == "optimizer" else torch.optim.SGD)(model.parameters(), 0.1, momentum=0.9)
    optimizer = GuardedOptimizer(optimizer, model) if is_wrapped else optimizer
    for x, weight in batches:

        def closure(x=x, weight=weight):
            optimizer.zero_grad()
            (loss := weight * model(x).pow(2).mean()).backward()
            if sharer == "loop":
                share(model.parameters())
            return loss

        optimizer.step(closure) if has_closure else (closure(), optimizer.step())
    return model.state_dict()


def check(rank, bad, sharer, *style):
    """Ranks that share nothing take different numbers of steps, so a vote would hang."""
    data = torch.randn(5 + rank * (sharer is None), 4, 3, generator=torch.Generator().manual_seed(rank))
    faulty = [(x * torch.nan if rank and index == bad else x, 1) for index, x in enumerate(data)]
    if (bad, sharer) == (0, "optimizer"):  # which is not known yet, so the bad rank adds nothing to the step
        by_hand = [(x, 0 if rank and index == bad else 1) for index, x in enumerate(data)]
    else:
        by_hand = [(x, 1) for index, x in enumerate(data) if index != bad or not (rank or sharer)]
    torch.testing.assert_close(trained(faulty, sharer, *style), trained(by_hand, sharer, *style))


def check_leaving(rank, has_closure, is_wrapped):
    """After steps under DDP, the ranks have uneven inputs, and then rank 0 goes on with the bare module."""
    torch.manual_seed(0)
    model, x = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1)), torch.ones(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.125)
    optimizer = GuardedOptimizer(optimizer, model) if is_wrapped else optimizer

    def steps(module, factors):
        for factor in factors:

            def closure(factor=factor):
                optimizer.zero_grad()
                (loss := module(x * factor).mean()).backward()
                return loss

            optimizer.step(closure) if has_closure else (closure(), optimizer.step())

    start = model.module.bias.item()
    steps(model, [1, torch.nan if rank else 1, 1])
    dist.barrier()
    steps(model.module, [] if rank else [1, torch.nan, 1])
    if rank == 0:  # a probe of its own, whose optimizer also holds the model's weights
        head = torch.nn.Linear(1, 1)
        probe = torch.optim.SGD([*head.parameters(), *model.parameters()], 0.0)
        probe = GuardedOptimizer(probe, head) if is_wrapped else probe
        backward = lambda: head(model.module(x)).sum().backward()  # noqa: E731
        probe.step(backward) if has_closure else (backward(), probe.step())
    steps(model, [1])
    with model.join(divide_by_initial_world_size=False):
        steps(model, [1] * (3 - rank))
    torch.testing.assert_close(model.module.bias.item(), start - 8 * 0.125)


def check_one_stepper(rank):
    """Rank 0 alone keeps an optimizer's state, and sends the others the weights."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    start, optimizer = model.module.bias.item(), torch.optim.SGD(model.parameters(), 0.125)
    for factor in (1, torch.nan, 1):
        optimizer.zero_grad()
        (model(torch.ones(3)).sum() * factor).backward()
        if rank == 0:
            optimizer.step()
        dist.broadcast(model.module.bias.data, 0)
    torch.testing.assert_close(model.module.bias.item(), start - 2 * 0.125)


def check_late_rank(rank):
    """The second rank's first batch takes longer than the first waits before its closure. They still vote."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model)
    time.sleep(rank * 2 * ranks._PATIENCE)
    for x in torch.tensor([[1.0], [rank]]):
        optimizer.step(lambda x=x: (optimizer.zero_grad(), torch.where(x != 0, 1 / model(x), 0).backward())[1])
    assert [each.action for each in optimizer.incidents] == ["repaired"]


def check_compression(rank, has_closure):
    """PowerSGD carries each step's error into the next."""

    def trained_on(batches):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches:

            def closure(x=x):
                optimizer.zero_grad()
                (loss := model(x).square().mean()).backward()
                return loss

            optimizer.step(closure) if has_closure else (closure(), optimizer.step())
        return model.state_dict()

    data = [*torch.randn(6, 4, 8, generator=torch.Generator().manual_seed(rank))]
    bad = data[0] * (torch.nan if rank else 1)
    torch.testing.assert_close(trained_on([*data[:4], bad, *data[4:]]), trained_on(data))


def main(rank):
    warnings.simplefilter("ignore")
    store = f"file://{os.path.abspath('group')}"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), world_size=2, rank=rank)
    for case in itertools.product([0, 2], [None, "loop", "optimizer"], [False, True], [False, True]):
        print(rank, case, file=sys.stderr)
        check(rank, *case)
    for style in itertools.product([False, True], repeat=2):
        check_leaving(rank, *style)
    for has_closure in (False, True):
        check_compression(rank, has_closure)
    check_one_stepper(rank)
    check_late_rank(rank)
    dist.barrier()


if __name__ == "__main__":
    torch.compiler.disable(print)  # so that the ranks need not each import the compiler
    gc.freeze()  # nor search through it for each model
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
