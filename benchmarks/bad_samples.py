"""What dropping bad samples costs, as ratios to the same Trainer without the guard.

    python benchmarks/bad_samples.py [MLP] [CNN] [transformer] [--threads N]

One row of each bad batch has a NaN weight. Each such step runs as written, fails, and is replayed with the whole proof.
The plain Trainer gets the whole batch, without the NaN. The Trainers take turns step by step, and are timed in CPU
seconds, which include writing each incident to the log and TensorBoard.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import warnings
from time import process_time

import lightning as L
import torch
from cost import Turn, print_header, print_row
from greenlet import greenlet
from torch.utils.data import DataLoader
from workloads import WORKLOADS, Task

from gradguard import GradGuard

POLICY = {"repair": {"accept": ["exact", "convention", "partial"]}}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
FIRST_BAD = 5
STEPS = {"MLP": 300, "CNN": 60, "transformer": 24}


def train(name: str, bad_steps: range, folder: str, *callbacks: L.Callback) -> None:
    workload = WORKLOADS[name]
    made = [workload.batch(faulty=False) for _ in range(8)]
    batches = [dict(made[step % 8]) for step in range(STEPS[name])]
    for step in bad_steps:
        batches[step]["weight"] = batches[step]["weight"].index_fill(0, torch.tensor([step % 8]), torch.nan)
    trainer = L.Trainer(callbacks=[*callbacks, Turn()], max_epochs=1, default_root_dir=folder, devices=1, **QUIET)
    trainer.fit(Task(workload, lambda errors, weight: (errors * weight).mean()), DataLoader(batches, batch_size=None))


def measure(name: str) -> None:
    steps, guards = STEPS[name], [GradGuard(POLICY), GradGuard(POLICY)]
    arms = [(range(0), []), (range(FIRST_BAD, steps), guards[:1]), (range(FIRST_BAD, FIRST_BAD + 1), guards[1:])]
    seconds: list[list[float]] = [[] for _ in arms]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        runs = [greenlet(lambda bad=bad, own=own: train(name, bad, folder, *own)) for bad, own in arms]
        for _ in range(steps):
            for run, own in zip(runs, seconds, strict=True):
                start = process_time()
                run.switch()
                own.append(process_time() - start)
        for run in reversed(runs):  # patches come off in the reverse order
            run.switch()
    if [len(each.dropped_samples) for each in guards[0].incidents] != [1] * (steps - FIRST_BAD):
        raise RuntimeError(f"expected each bad step to lose one sample:\n{guards[0].summary()}")
    step = statistics.median(seconds[0])
    plain, always, once = (each[FIRST_BAD + 3 :] for each in seconds)

    def ratio(own: list[float]) -> str:
        return f"{statistics.median(a / b for a, b in zip(own, plain, strict=True)):.2f} ({sum(own) / sum(plain):.2f})"

    replays = statistics.median(each.replays for each in guards[0].incidents[1:])
    first = f"{seconds[1][FIRST_BAD] / step:.1f}"
    print_row(name, f"{step * 1e3:.1f} ms", first, ratio(always), f"{replays:g}", ratio(once))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(STEPS), metavar="MODEL")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - STEPS.keys():
        parser.error(f"unknown models {sorted(unknown)}; choose from {list(STEPS)}")
    torch.set_num_threads(arguments.threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    later = "Each later bad step: median (mean), limit 5"
    print_header(
        "Model", "Plain step", "First incident in steps, limit 15", later, "Its replays", "A later healthy step"
    )
    for name in arguments.models:
        measure(name)


if __name__ == "__main__":
    main()
