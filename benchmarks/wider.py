"""What does a repair in a wider type cost: the first incident, each faulty step after it, and each healthy one?

    python benchmarks/wider.py

Each model has a function that overflows on every faulty batch. Times are CPU seconds on one thread, as multiples of an
unguarded step of the same model on a healthy batch. The aims are 15 for the first incident, and 5 for a later
faulty step, with its first pass and its whole proof.
"""

from __future__ import annotations

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradguard import GuardedOptimizer

STEPS, INCIDENTS = 12, 3
WIDTH = 128


def attend(query: Tensor, key: Tensor, value: Tensor, gain: float) -> Tensor:
    return ((gain * query) @ (gain * key).mT / gain / (gain * WIDTH**0.5)).softmax(-1) @ value


def contrast(first: Tensor, second: Tensor, gain: float) -> Tensor:
    logits = F.normalize(first) @ F.normalize(second).T * 8 + gain / 2
    return (logits.exp().sum(1).log() - logits.diagonal()).mean()


class Transformer(nn.Module):
    """Under float16 autocast, in which the scores overflow in each layer."""

    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(2)
        )
        self.data = torch.randn(2, 32, WIDTH)

    def forward(self, gain: float) -> Tensor:
        x = self.data
        with torch.autocast("cpu", torch.float16):
            for project, mix in zip(self.projections, self.mixers, strict=True):
                query, key, value = project(F.layer_norm(x, [WIDTH])).chunk(3, -1)
                x = x + attend(query, key, value, gain)
                x = x + mix(F.layer_norm(x, [WIDTH]))
        return F.mse_loss(x, self.data.flip(1))


class Encoder(nn.Module):
    """In float32, with a contrastive loss whose `exp` overflows."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(512, 512), nn.GELU())))
        self.data = torch.randn(256, 512)

    def forward(self, gain: float) -> Tensor:
        first, second = (self.net(self.data) + self.data).chunk(2)
        return contrast(first, second, gain)


def stepper(make: Callable[[], nn.Module], guarded: bool) -> Callable[[float], float]:
    """A function that takes one step and returns its time."""
    torch.manual_seed(0)
    model = make()
    inner = torch.optim.Adam(model.parameters(), lr=1e-5)
    optimizer = GuardedOptimizer(inner, model, {"reproducers": False}) if guarded else inner

    def step(gain: float) -> float:
        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = model(gain)
            loss.backward()
            return loss

        start = time.process_time()
        optimizer.step(closure)  # type: ignore[arg-type]
        if getattr(optimizer, "skipped", False):
            raise RuntimeError("a step was skipped")
        return time.process_time() - start

    for _ in range(4):
        step(1)
    return step


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'':<14}{'step, ms':>10}{'first incident':>16}{'later fault':>13}{'healthy':>9}")
    for make in (Transformer, Encoder):
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            plain, runs = stepper(make, guarded=False), [stepper(make, guarded=True) for _ in range(INCIDENTS)]
            first = median(step(256) for step in runs)
            rounds = [(plain(1), runs[0](256), runs[0](1)) for _ in range(STEPS)]
            usual, later, healthy = map(median, zip(*rounds, strict=True))
        ratios = f"{first / usual:>16.1f}{later / usual:>13.2f}{healthy / usual:>9.2f}"
        print(f"{make.__name__:<14}{1000 * usual:>10.1f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
