"""Trainers on two gloo processes, with the faults on the second. The scenarios share one launch, which is slow."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from failing_rank import standing_aside
from loops.huggingface_jobs import (
    PARTIAL,
    TinyLlama,
    everything,
    guarded,
    llama,
    sft_trainer,
    texts,
    trained,
    trainer_for,
    with_features,
    without,
)
from transformers.distributed import DistributedConfig

from gradguard.core.guard import Guard
from gradguard.core.step import Step


def sharded_trainer(model, batches, **settings):
    by_hand = model.model.embed_tokens.by_hand
    model = TinyLlama.from_pretrained("saved", distributed_config=DistributedConfig(fsdp_size=2))
    model.model.embed_tokens.by_hand = by_hand
    return trainer_for(model, batches, **settings)


SCENARIOS = {
    "ddp": trainer_for,
    "ddp, checkpointing": partial(trainer_for, activation_checkpointing=True, include_num_input_tokens_seen="all"),
}
if "--sweep" in sys.argv:
    SCENARIOS |= {"ddp, sft": sft_trainer, "fsdp": sharded_trainer}
FAILURES = {
    "at the start": (Guard, "__init__", 0, {}),
    "in a step": (Step, "end", 0, {}),
    "before a checkpoint": (Step, "end", 0, {"save_strategy": "steps", "save_steps": 1}),
    "after the last vote": (Step, "end", 2, {}),
}


def healthy_run(batches, settings):
    guarded(trainer := trainer_for(llama(), batches, **settings))
    return {"guarded": everything(trainer), "by hand": everything(trained(trainer_for(llama(), batches, **settings)))}


def local(value):
    if isinstance(value, dict):
        return {name: local(each) for name, each in value.items()}
    return value.to_local() if hasattr(value, "to_local") else value


def main(rank):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    torch.distributed.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    batches = texts(".. r. .x .r .." if rank else "." * 10, seed=rank)
    runs = [(name, make, batches, without(batches, {2}, 2), None) for name, make in SCENARIOS.items()]
    rows = (with_features(texts(".. .. ..", seed=rank), {2: 1, 5: 4} if rank else {}, each) for each in (False, True))
    for name, make, batches, by_hand, policy in [*runs, ("ddp, samples", trainer_for, *rows, PARTIAL)]:
        trainer = make(llama(), batches, gradient_accumulation_steps=2)
        guard = guarded(trainer, policy)
        other = trained(make(llama(by_hand=True), by_hand, gradient_accumulation_steps=2))
        seen = {"guarded": local(everything(trainer)), "by hand": local(everything(other))}
        torch.save(seen | {"incidents": guard.incidents, "swaps": guard.swaps}, f"{name} on {rank}.pt")
    for name, (owner, method, call, settings) in FAILURES.items():
        run = partial(healthy_run, texts("...", seed=rank), settings)
        torch.save(standing_aside(owner, method, run, call), f"fails {name} on {rank}.pt")


if __name__ == "__main__":
    llama().save_pretrained("saved")
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
