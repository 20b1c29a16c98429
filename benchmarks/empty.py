"""What a later step costs under the rule Empty, as a ratio to the fix by hand without the guard.

    python benchmarks/empty.py

Times `GuardedOptimizer` in CPU seconds on one thread. The arms take turns step by step, and each figure is a median.
Exits non-zero if a faulty step costs more than five.
"""

from __future__ import annotations

import contextlib
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import WORKLOADS, Workload

from gradguard import GuardedOptimizer

STEPS = {"MLP": 100, "CNN": 20, "transformer": 8}
LIMIT = 5
WARM_UP = 4


def arm(workload: Workload, guarded: bool, empty: bool) -> Callable[[], float]:
    """A function that takes one step and times it. The first mask is always empty, so that the site is known."""
    torch.manual_seed(0)
    model = workload.make()
    batch = workload.batch(faulty=False)
    optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    optimizer = GuardedOptimizer(optimizer, model) if guarded else optimizer
    mask = torch.zeros(batch["labels"].numel())

    def closure() -> Tensor:
        optimizer.zero_grad()
        errors = F.cross_entropy(model(batch["x"]).flatten(0, -2), batch["labels"].flatten(), reduction="none")
        loss = errors.mean() + (errors * mask).sum() / (mask.sum() if guarded else mask.sum().clamp(min=1))
        loss.backward()
        return loss

    def step() -> float:
        start = time.process_time()
        optimizer.step(closure)  # type: ignore[arg-type]
        seconds = time.process_time() - start
        if getattr(optimizer, "skipped", False):
            raise RuntimeError("the step was not repaired")
        return seconds

    optimizer.step(closure)  # type: ignore[arg-type]
    mask.fill_(not empty)
    return step


def main() -> int:
    torch.set_num_threads(1)
    print(f"{'':<14}{'by hand':>10}{'faulty':>10}{'healthy':>12}")
    worst = 0.0
    for name, steps in STEPS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            with contextlib.redirect_stderr(io.StringIO()):
                arms = [arm(WORKLOADS[name], *each) for each in ((False, True), (True, True), (True, False))]
                turns = [[step() for step in arms] for _ in range(WARM_UP + steps)][WARM_UP:]
            del arms
        plain, faulty, healthy = map(statistics.median, zip(*turns, strict=True))
        print(f"{name:<14}{1000 * plain:>7.1f} ms{faulty / plain:>9.2f}x{healthy / plain:>11.2f}x", flush=True)
        worst = max(worst, faulty / plain)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
