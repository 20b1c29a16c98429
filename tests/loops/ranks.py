"""Two processes from `torch.multiprocessing.spawn`, or from torchrun, with the faults on the second alone."""

import faulthandler
import os
import sys

import torch
import torch.distributed as dist
from styles import KINDS, batches, network, root, root_by_hand, sgd, train_simply


def train(rank):
    faulthandler.dump_traceback_later(300, exit=True)  # a hang must say where
    dist.init_process_group("gloo", init_method=f"file://{os.path.abspath('group')}", rank=rank, world_size=2)
    states = []
    for loss, lost in ((root, ()), (root_by_hand, (2, 4, 5))):
        model = torch.nn.parallel.DistributedDataParallel(network())
        data = batches(KINDS if rank else "." * len(KINDS), lost, seed=rank)
        train_simply(model, sgd(model.parameters()), data, loss)
        states.append(model.state_dict())
    torch.testing.assert_close(*states)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]))
    else:
        sgd(network().parameters())  # so that forked processes need not each import what an optimizer does
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[1])
