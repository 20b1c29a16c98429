"""Does the first repair take ten times as long for ten times the faults, and no more?

    python benchmarks/many_faults.py

Times the first step under `GuardedOptimizer`, and within it the suggested fix, in CPU seconds. A growth of 1 is linear:
it is the time for each fault at the large size, over that at the small one. An incident names at most 200 culprits.
"""

from __future__ import annotations

import contextlib
import io
import runpy
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn

from gradguard import GuardedOptimizer
from gradguard.patch import suggest

ADDED = "total = total + torch.where(z != 0, 1 / z, 1).sum()"
FED_BACK = "z = torch.where(x != 0, 1 / z, 0)"
CASES = [
    ("separate lines", ADDED, False, 20),
    ("one line in a loop", ADDED, True, 100),
    ("one line fed its own result", FED_BACK, True, 100),
]
FACTOR, REPEATS = 10, 3


def source_of(line: str, loops: bool, faults: int) -> str:
    body = f"    for _ in range({faults}):\n        {line}\n" if loops else f"    {line}\n" * faults
    return f"import torch\n\n\ndef loss(w, x):\n    z, total = w * x, 0\n{body}    return total + z.sum()\n"


def seconds(source: str) -> tuple[float, float]:
    """For the whole step, and for its suggestion."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()):
        file = Path("model.py").absolute()
        file.write_text(source)
        loss_of, model = runpy.run_path(str(file))["loss"], nn.ParameterList([torch.ones(3)])
        optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters()), model)

        def closure() -> Tensor:
            loss = loss_of(model[0], torch.arange(3.0))
            loss.backward()
            return loss

        start = time.process_time()
        optimizer.step(closure)
        stepped = time.process_time()
        (incident,) = optimizer.incidents
        if incident.action != "repaired" or suggest(incident) is None:
            raise RuntimeError(f"expected a repair with a fix, got {incident}")
        return stepped - start, time.process_time() - stepped


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'':<30}{'faults':>12}{'step':>18}{'growth':>8}{'suggestion':>18}{'growth':>8}")
    for name, line, loops, faults in CASES:
        sources = (source_of(line, loops, count) for count in (faults, FACTOR * faults))
        few, many = (min(seconds(source) for _ in range(REPEATS)) for source in sources)
        cells = (f"{a:>10.3f}{b:>8.3f}{b / a / FACTOR:>8.2f}" for a, b in zip(few, many, strict=True))
        print(f"{name:<30}{faults:>6}{FACTOR * faults:>6}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
