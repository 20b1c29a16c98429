"""What the guard costs a loop with no closure, as ratios to the same loop without it.

    python benchmarks/plain_loop.py [WORKLOAD ...] [--threads N] [--steps N]

The arms take turns in short bursts, since whole runs differ by more than what is measured. Times are CPU time.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import statistics
import tempfile
from collections.abc import Callable
from time import process_time

import torch
import torch.nn.functional as F
import workloads
from workloads import WORKLOADS, Workload

from gradguard import GuardedOptimizer
from gradguard.loops.plain import waiting
from gradguard.loops.plain.listener import this_threads_listener

BURST = 5
ARMS = {"plain": None, "healthy": 0, "waiting": 1, "with a swap": 3}
"""How many faulty steps come first."""


def stepper(workload: Workload, faults: int | None, folder: str) -> Callable[[], None]:
    torch.manual_seed(0)
    model = workload.make()
    optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    if faults is not None:
        optimizer = GuardedOptimizer(optimizer, model, log_dir=folder)

    def step(batch: workloads.Batch = workload.batch(False)) -> None:  # noqa: B008
        optimizer.zero_grad()
        logits = model(batch["x"])
        errors = F.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten(), reduction="none")
        workloads.discarded(errors.view(len(logits), -1).mean(1) + 1, batch["weight"]).backward()
        optimizer.step()

    this_threads_listener().reset()
    for _ in range(faults or 0):
        step(workload.batch(True))
    return step


def burst(step: Callable[[], None]) -> float:
    this_threads_listener().reset()
    step()  # after which a guard that waits or mends is listening again
    began = process_time()
    for _ in range(BURST):
        step()
    return (process_time() - began) / BURST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["MLP", "CNN", "transformer"], metavar="WORKLOAD")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, help="for each arm")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    waiting.FIRST_WAIT = 10**9
    for name in arguments.names:
        workload, seconds = WORKLOADS[name], {arm: list[float]() for arm in ARMS}
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            steps = {arm: stepper(workload, faults, folder) for arm, faults in ARMS.items()}
            for _ in range(max((arguments.steps or workload.steps // 4) // BURST, 1)):
                for arm, step in steps.items():
                    seconds[arm].append(burst(step))
        plain = seconds.pop("plain")
        ratios = {
            arm: statistics.median(a / b for a, b in zip(own, plain, strict=True)) for arm, own in seconds.items()
        }
        cells = "".join(f"   {arm} {ratio:.2f}" for arm, ratio in ratios.items())
        print(f"{name:<12} plain step {statistics.median(plain) * 1e3:6.1f} ms{cells}", flush=True)


if __name__ == "__main__":
    main()
