"""For how many incident cases does `gradguard report --patch` give a file that trains with no guard?

    python benchmarks/patches.py CASES [--show]

CASES is a folder of Python files, each with `Model`, `batch(poisoned)` and, if a repair exists, `reference(model,
batch)`. Each case is trained under the guard, patched with `git apply`, and trained again in plain PyTorch. A patch is
right if the weights end at those of the reference. Exits non-zero if any patch is wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

from gradguard import GuardedOptimizer
from gradguard.outputs import incident_log
from gradguard.patch import build_patch

STEPS, POISONED = 5, (1, 3)
TOLERANCE = 1e-3  # of each tensor's movement

Loss = Callable[[nn.Module, dict[str, Tensor]], Tensor]


def imported(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def trained(case: ModuleType, poisoned_loss: Loss = nn.Module.__call__, log_dir: Path | None = None) -> list[Tensor]:
    """How far each weight and buffer moved. With `log_dir`, the guard is on."""
    torch.manual_seed(0)
    model = case.Model()
    start = [value.detach().clone() for value in model.state_dict().values()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5, weight_decay=0.05)
    if log_dir:
        optimizer = GuardedOptimizer(optimizer, model, log_dir=log_dir)
    for step in range(STEPS):
        torch.manual_seed(step + 1)
        # A later batch may bring another fault to the same line, which a patch must not get silently wrong.
        is_later = step == POISONED[-1] and hasattr(case, "later_batch") and not log_dir
        batch = case.later_batch() if is_later else case.batch(step in POISONED)

        def closure(batch: dict[str, Tensor] = batch, poisoned: bool = step in POISONED) -> Tensor:
            optimizer.zero_grad()
            loss = poisoned_loss(model, batch) if poisoned else model(batch)
            loss.backward()
            return loss

        optimizer.step(closure)
    pairs = zip(model.state_dict().values(), start, strict=True)
    return [(after.double() - before)[before.isfinite()] for after, before in pairs]


def verdict(original: Path, folder: Path) -> tuple[str, str]:
    file = folder / original.name
    file.write_bytes(original.read_bytes())
    case = imported(file)
    with contextlib.redirect_stderr(io.StringIO()):
        trained(case, log_dir=folder)
    incidents = [each for log in incident_log.folders_under(folder) for each in incident_log.read(log)]
    patch = build_patch(incidents, folder)
    if not patch.diff:
        reasons = "; ".join(reason for _, reason in patch.refused.values())
        repaired = any(each.action == "repaired" for each in incidents)
        return ("advice, though repaired" if repaired else "advice" if incidents else "no incident"), reasons
    subprocess.run(["git", "apply"], input=patch.diff, cwd=folder, check=True)
    pairs = zip(trained(imported(file)), trained(case, getattr(case, "reference", nn.Module.__call__)), strict=True)
    agrees = all((got - expected).norm() <= TOLERANCE * expected.norm() + 1e-6 for got, expected in pairs)
    return "right patch" if agrees else "WRONG PATCH", "\n" + patch.diff.decode()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, metavar="CASES")
    parser.add_argument("--show", action="store_true", help="print the right patches too")
    arguments = parser.parse_args()
    files = sorted(arguments.cases.glob("*.py"))
    if not files:
        parser.error(f"no cases in {arguments.cases}")
    sys.dont_write_bytecode = True  # or the patched file could be read from the unpatched one's cache
    totals = Counter[str]()
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            outcome, details = verdict(file, Path(folder))
        totals[outcome] += 1
        print(f"{file.stem}: {outcome}. {details if arguments.show or outcome != 'right patch' else ''}")
    print(f"Of {len(files)} cases:", *(f"\n  {count:3} {outcome}" for outcome, count in totals.most_common()))
    print(f"Wrong patches: {totals['WRONG PATCH']}")
    return 1 if totals["WRONG PATCH"] else 0


if __name__ == "__main__":
    sys.exit(main())
