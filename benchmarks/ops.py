"""How much faster each op is than what it replaces, forward plus backward in float32.

    python benchmarks/ops.py [--only TEXT] [--seconds 3] [--threads 1 2] [--device cpu]

The two sides take turns, so that a busy machine slows both. A ratio is of their best times, which noise affects
least.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from kornia.geometry import conversions as kornia

from gradguard import ops

Run = Callable[[], object]

CONVERSION_TARGETS = {
    "convert_points_from_homogeneous": 10,
    "axis_angle_to_rotation_matrix": 10,
    "quaternion_to_axis_angle": 10,
    "rotation_matrix_to_quaternion": 10,
    "axis_angle_to_quaternion": 3,
    "quaternion_to_rotation_matrix": 3,
    "rotation_matrix_to_axis_angle": 3,
}


@dataclass(frozen=True)
class Case:
    name: str
    target: float
    build: Callable[[], tuple[Run, Run]]
    """Makes the data, and returns their run and ours."""


def both_passes(theirs, ours, *inputs):
    """Runs of two functions on the same inputs and cotangent, once they are seen to agree."""
    leaves = [each.requires_grad_() for each in inputs if each.is_floating_point()]
    expected = theirs(*inputs)
    torch.testing.assert_close(ours(*inputs), expected, atol=1e-3, rtol=1e-3)
    cotangent = torch.randn(expected.shape)

    def run(function):
        return torch.autograd.grad(function(*inputs), leaves, cotangent)

    return partial(run, theirs), partial(run, ours)


def scan(count, size):
    tensors, found, scale = [torch.randn(size) for _ in range(count)], torch.zeros(1), torch.ones(1)

    def amp_check():
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, scale)
        return found.item()

    return amp_check, partial(ops.all_finite, tensors)


def masked_divide():
    def by_hand(mask, s, t):
        return torch.where(mask, s / torch.where(mask, t, 1.0), s)

    def ours(mask, s, t):
        return ops.where(mask, torch.div, lambda s, t: s, s, t)

    mask = torch.rand(4_000_000) < 0.5
    return both_passes(by_hand, ours, mask, torch.randn(mask.shape), (torch.rand(mask.shape) + 0.5) * mask)


def composite(layers):
    def by_cumprod(indices, alphas, features):
        alphas = alphas * (indices >= 0)
        light = torch.cat([torch.ones_like(alphas[:, :1]), (1 - alphas[:, :-1]).cumprod(1)], 1)
        # index_select, because its backward is several times quicker than that of features[:, indices].
        gathered = features.index_select(1, indices.clamp(min=0).flatten()).view(-1, *indices.shape)
        return (alphas * light * gathered).sum(2).transpose(0, 1)

    shape = (4, layers, 128, 128)
    indices = torch.randint(-1, 10_000, shape)
    return both_passes(by_cumprod, ops.alpha_composite, indices, torch.rand(shape), torch.randn(3, 10_000))


def sample(*shape):
    grid = torch.rand(shape[0], *shape[2:], len(shape) - 2) * 2 - 1
    return both_passes(partial(F.grid_sample, align_corners=False), ops.grid_sample, torch.randn(shape), grid)


def convert(name, rows):
    source, vectors = name.partition("_to_")[0], torch.randn(rows, 3)
    if source == "axis_angle":
        data = vectors
    elif source in ("quaternion", "rotation_matrix"):
        data = getattr(kornia, f"axis_angle_to_{source}")(vectors)
    else:
        data = torch.randn(rows, 4)
    return both_passes(getattr(kornia, name), getattr(ops, name), data)


def cases() -> Iterator[Case]:
    yield Case("all_finite, 62 x 190,000", 1.2, partial(scan, 62, 190_000))
    yield Case("all_finite, 2,000 x 64", 0.9, partial(scan, 2000, 64))
    yield Case("where, 4M", 1.5, masked_divide)
    for layers in (8, 32):
        yield Case(f"alpha_composite, K={layers}", 5, partial(composite, layers))
    yield Case("grid_sample, 8x3x256x256", 1.3, partial(sample, 8, 3, 256, 256))
    yield Case("grid_sample, 2x4x32x32x32", 2, partial(sample, 2, 4, 32, 32, 32))
    for name, target in CONVERSION_TARGETS.items():
        yield Case(f"{name}, 1M", target, partial(convert, name, 1_000_000))
    for name in CONVERSION_TARGETS:
        yield Case(f"{name}, 64", 1, partial(convert, name, 64))


def best_times(runs: tuple[Run, Run], seconds: float, wait: Run) -> list[float]:
    times: list[list[float]] = [[], []]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 10 or time.perf_counter() < deadline:
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            wait()
            taken.append(time.perf_counter() - start)
    return [min(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    parser.add_argument("--seconds", type=float, default=3, help="for each case and thread count")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    wait = torch.cuda.synchronize if options.device == "cuda" else torch.cpu.synchronize

    print(f"{'':38}{'target':>7}{'threads':>8}{'theirs ms':>11}{'ours ms':>9}{'ratio':>8}")
    for case in (each for each in cases() if options.only in each.name):
        torch.manual_seed(0)
        with torch.device(options.device):
            runs = case.build()
        for threads in options.threads:
            torch.set_num_threads(threads)
            theirs, ours = best_times(runs, options.seconds, wait)
            figures = f"{case.target:6g}x{threads:8}{theirs * 1e3:11.3f}{ours * 1e3:9.3f}{theirs / ours:7.2f}x"
            print(f"{case.name:38}{figures}{'  missed' if theirs / ours < case.target else ''}", flush=True)


if __name__ == "__main__":
    main()
