"""The tests that take a device, then both benchmarks, on CUDA. What it prints after the tests is Markdown.

    make test-gpu

It needs pytest, greenlet and kornia beside this package, and no network. A part that fails or runs out of its time is
named at the end, and the others still run.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

from gradguard.ops import backends

ROOT = Path(__file__).parents[1]

# Each with its seconds, which add up to under ten minutes.
PARTS = {
    "the tests": (
        260,
        [
            "-m",
            "pytest",
            "-q",
            "-k",
            "cuda or accelerator",
            *(f"tests/{part}" for part in ("ops", "conformance", "repair", "rules")),
        ],
    ),
    "the guard's cost": (230, ["benchmarks/cost.py", "healthy", "swaps", "first", "--accelerator", "cuda"]),
    "the safe ops": (90, ["benchmarks/ops.py", "--device", "cuda", "--seconds", "1"]),
}


def failure_of(arguments: list[str], seconds: int) -> str | None:
    try:
        code = subprocess.run([sys.executable, "-u", *arguments], cwd=ROOT, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"was stopped after {seconds} s"
    return f"ended with status {code}" if code else None


def main() -> str | None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU. Name a Python that does: make test-gpu GPU_PYTHON=..."
    kernels = "with" if backends.cuda else "WITHOUT"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {kernels} gradguard's CUDA kernels", flush=True)
    failures = {name: failure_of(arguments, seconds) for name, (seconds, arguments) in PARTS.items()}
    return "\n".join(f"Failed: {name} {failure}" for name, failure in failures.items() if failure) or None


if __name__ == "__main__":
    sys.exit(main())
