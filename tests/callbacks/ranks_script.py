"""Trains on two processes with the faults on rank 1, beside the run fixed by hand. Saves what each rank saw."""

import itertools
import sys
import warnings
from datetime import timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from failing_rank import standing_aside
from harness import fit, reversed_by, unseen
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from tasks import Task, batches, everything
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel

from gradguard import GradGuard, GuardedOptimizer, is_replaying
from gradguard.core.first_passes import PATIENCE
from gradguard.core.guard import Guard
from gradguard.core.step import Step
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.monkeypatch import patched
from gradguard.repair import confirmation, search

TIMEOUT = timedelta(seconds=60)


class Distances(Task):
    """Its fault needs the rule Immaterial, and so extra backward passes."""

    communicates = False

    def loss(self, x, gain):
        y = self.net(x)
        y = all_reduce(y) * 0.1 + y if self.communicates else y
        self.error(y, gain)
        self.seen.update(y.detach().flatten())
        gaps = y * (gain * 3 - gain * 2.5)
        return gaps.abs().sum() if self.by_hand else gaps.square().sum(1).sqrt().sum()


class Communicates(Distances):
    communicates = True


class Saves(Task):
    def on_train_batch_end(self, *_):
        self.trainer.save_checkpoint("each step.ckpt")


class Manual(Task):
    def __init__(self, by_hand):
        super().__init__(by_hand)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        self.optimizers().zero_grad()
        self.manual_backward(output["loss"])
        self.optimizers().step()
        return output

    def configure_optimizers(self):
        return super().configure_optimizers()["optimizer"]


class Toggles(Manual):
    """Each backward pass leaves the other optimizer's parameters unused, as in a GAN."""

    def training_step(self, batch, batch_idx):
        for index, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            output = (
                Task.training_step(self, batch, batch_idx) if index else {"loss": self.net[0](batch["x"]).sin().mean()}
            )
            self.manual_backward(output["loss"])
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
        return output

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.05) for part in (self.net[0], self.net[1:])]


class CountsOnOneRank(Task):
    """Only rank 0 counts its passes. If `is_read`, a count that cannot be rewound scales its gradient."""

    passes, is_read = 0, False
    replays = unseen(itertools.count(2).__next__)

    def loss(self, x, gain):
        self.passes += self.global_rank == 0
        is_off = self.is_read and is_replaying() and self.global_rank == 0
        return reversed_by(self.replays() if is_off else 1, super().loss(x, gain))


class ReadsItsCount(CountsOnOneRank):
    is_read = True


class FailsOnReplay(Task):
    def loss(self, x, gain):
        if is_replaying() and self.global_rank == 1:
            raise KeyError("only here")
        return super().loss(x, gain)


def sharded(cls):
    class Sharded(cls):
        def configure_model(self):
            for part in (self.net[0], self.net[3], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    return Sharded


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def own_batches(kinds):
    rank = dist.get_rank()
    made = batches(kinds if rank == 1 else "." * len(kinds))
    return [{**batch, "x": batch["x"] + rank} for batch in made]


def train(task, made, *callbacks, fsdp=False, ddp=None, **options):
    strategy = ModelParallelStrategy(2, 1, timeout=TIMEOUT) if fsdp else DDPStrategy(timeout=TIMEOUT, **ddp or {})
    trainer = fit(task, made, *callbacks, strategy=strategy, devices=2, use_distributed_sampler=False, **options)
    return whole(everything(trainer))


def compare(cls, kinds, lost="x", **options):
    guard, size, made = GradGuard(), options.get("accumulate_grad_batches", 1), own_batches(kinds)
    skipped = {index // size for index, kind in enumerate(kinds) if kind in lost}
    guarded = train(cls(by_hand=False), made, guard, **options)
    rest = [batch for index, batch in enumerate(made) if index // size not in skipped]
    return report(guard, guarded, train(cls(by_hand=True), rest, **options))


def report(guard, guarded, by_hand):
    return {"guarded": guarded, "by hand": by_hand, "incidents": guard.incidents, "swaps": guard.swaps}


def with_an_error_in(owner, name, **options):
    with patched(owner, name, (lambda *_, **__: 1 / 0) if dist.get_rank() == 1 else getattr(owner, name)):
        return compare(options.pop("cls", Task), ".r.", lost="r", **options)


def plain_loop(kinds=".rx.r", has_closure=True):
    def run(task, made, guarded):
        task.forward = task.loss
        model, optimizer = DistributedDataParallel(task), task.configure_optimizers()["optimizer"]
        optimizer = GuardedOptimizer(optimizer, task) if guarded else optimizer
        for batch in made:

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = model(batch["x"], batch["gain"])
                loss.backward()
                return loss

            optimizer.step(closure) if has_closure else (closure(), optimizer.step())
        return optimizer, {"weights": task.state_dict()}

    made = own_batches(kinds)
    rest = [batch for batch, kind in zip(made, kinds, strict=True) if kind != "x"]
    return report(*run(Task(), made, True), run(Task(by_hand=True), rest, False)[1])


def rollback(cls, **options):
    class Ruins(L.Callback):
        def on_train_batch_end(self, trainer, task, outputs, batch, index):
            if index == 2 and trainer.global_rank == 1:
                weight = task.net[0].weight.data
                (weight.to_local() if hasattr(weight, "to_local") else weight).fill_(torch.nan)

    guard, made = (
        GradGuard({"actions": ["repair", "skip", "rollback"], "rollback": {"every_n_steps": 2}}),
        own_batches("......"),
    )
    runs = train(cls(), made, guard, Ruins(), **options), train(cls(), made[:2] + made[4:], **options)
    return report(guard, *({key: run[key] for key in ("weights", "optimizer", "rate")} for run in runs))


def divergence():
    """Only rank 1's own loss grows, and the gradients stay zero until it overflows."""

    class Grows(Task):
        def loss(self, x, gain):
            size = torch.tensor(1e8) ** max(self.global_step - 4, 0) if self.global_rank == 1 else 1.0
            return super().loss(x, gain) * (0 if self.global_step < 9 else size) + size

    policy = {"actions": ["rollback"], "rollback": {"every_n_steps": 3, "keep": 4, "lr_factor": 0.5}}
    run = train(Grows(), own_batches("." * 10), guard := GradGuard(policy))
    return report(guard, run, run)


def collectives_of_a_healthy_step():
    calls, counts = [], []

    class Counts(L.Callback):
        def on_train_batch_end(self, *_):
            counts.append(len(calls))

    def counted(name):
        plain = getattr(dist, name)
        return patched(dist, name, lambda *args, **kwargs: calls.append(name) or plain(*args, **kwargs))

    with counted("all_reduce"), counted("all_gather_object"):
        train(Task(), own_batches(".r..r."), GradGuard(), Counts())
    return [later - earlier for earlier, later in pairwise(counts)][1:]


SCENARIOS = {
    "ddp": lambda: compare(Task, ".rx.r"),
    "ddp, first step": lambda: compare(Task, "r.x.r"),
    "ddp, accumulating": lambda: compare(Task, "..r.x..r", accumulate_grad_batches=2, gradient_clip_val=1.0),
    "ddp, bucket views": lambda: compare(Task, ".rx.r", ddp={"gradient_as_bucket_view": True}),
    "ddp, unused parameters": lambda: compare(Task, ".rx.r", ddp={"find_unused_parameters": True}),
    "ddp, static graph": lambda: compare(Task, "r.x.r", ddp={"static_graph": True}),
    "ddp, immaterial": lambda: compare(Distances, ".rx.r"),
    "ddp, immaterial beside a collective": lambda: compare(Communicates, ".rx.r"),
    "ddp, manual": lambda: compare(Manual, ".rx.r"),
    "ddp, toggling": lambda: compare(Toggles, ".r.r.", ddp={"find_unused_parameters": True}),
    "ddp, plain loop": plain_loop,
    "fsdp": lambda: compare(sharded(Task), ".rx.r", fsdp=True),
    "fsdp, accumulating": lambda: compare(sharded(Task), "..r.x..r", fsdp=True, accumulate_grad_batches=2),
    "fsdp, immaterial": lambda: compare(sharded(Distances), ".rx.r", fsdp=True),
    "a counter on one rank": lambda: compare(CountsOnOneRank, ".r" + "." * PATIENCE + "r"),
    "a counter that one rank reads": lambda: compare(ReadsItsCount, ".r.", lost="r"),
    "error in a replay": lambda: compare(FailsOnReplay, ".r.", lost="r"),
    "error in the trace": lambda: with_an_error_in(ForwardTrace, "add"),
    "error in the trace, fsdp": lambda: with_an_error_in(ForwardTrace, "__init__", cls=sharded(Task), fsdp=True),
    "error between replays": lambda: with_an_error_in(search, "proposal"),
    "error after the replays": lambda: with_an_error_in(confirmation, "verify"),
    "rollback": lambda: rollback(Task),
    "rollback, fsdp": lambda: rollback(sharded(Task), fsdp=True),
    "divergence": divergence,
    "collectives": collectives_of_a_healthy_step,
}
HEALTHY_RUNS = {
    "automatic": lambda: compare(Task, "." * 8, accumulate_grad_batches=2),
    "manual": lambda: compare(Manual, "....."),
    "closure": lambda: plain_loop("....."),
    "plain": lambda: plain_loop(".....", has_closure=False),
}
SCENARIOS |= {
    f"{loop} fails in {name}": partial(standing_aside, Step, name, run)
    for loop, run in HEALTHY_RUNS.items()
    for name in ("__init__", "_end_passes", "end")
}
SCENARIOS |= {
    f"{loop} fails at the start": partial(standing_aside, Guard, "__init__", run, 0)
    for loop, run in HEALTHY_RUNS.items()
}
SCENARIOS |= {
    "fails before the start": partial(standing_aside, GradGuard, "_takes_on", HEALTHY_RUNS["automatic"], 0),
    "fails after the last vote": partial(standing_aside, Step, "end", lambda: compare(Task, "...")),
    "fails before a checkpoint": partial(standing_aside, Step, "end", lambda: compare(Saves, ".....")),
    "fails under fsdp": partial(standing_aside, Step, "end", lambda: compare(sharded(Task), ".....", fsdp=True)),
}


class EveryOther:
    """Each spawned rank's share of the batches."""

    def __init__(self, made):
        self.made = made

    def __len__(self):
        return len(self.made) // 2

    def __getitem__(self, index):
        return self.made[2 * index + dist.get_rank()]


def main(launch, *names):
    warnings.simplefilter("ignore")
    if launch == "spawn":
        guard, task = GradGuard(), Task()
        made = [batch for pair in zip(batches("...."), batches(".rx."), strict=True) for batch in pair]
        options = {"strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}
        fit(task, EveryOther(made), guard, **options)
        by_hand = fit(Task(by_hand=True), EveryOther(made[:4] + made[6:]), **options).lightning_module
        torch.save(report(guard, task.state_dict(), by_hand.state_dict()), "spawn.pt")
        return
    fit(Task(), batches(".."), strategy=DDPStrategy(timeout=TIMEOUT), devices=2)  # starts the second process
    for name in names or SCENARIOS:
        torch.save(SCENARIOS[name](), Path(f"{name} on {dist.get_rank()}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
