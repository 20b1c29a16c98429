"""Write a user's file, run it under the guard, and apply a patch to it with git."""

import linecache
import subprocess
import textwrap
import types
from pathlib import Path

import torch
from harness import Guarded, Weights

HEALTHY = torch.tensor([[0.3, 0.6, 0.2], [0.5, 0.1, 0.4], [0.7, 0.2, 0.6], [0.4, 0.3, 0.1]], dtype=torch.float64)
FAULTY = HEALTHY * torch.tensor([[1], [0], [1], [1]])
IMPORTS = "import torch\nimport torch.nn.functional as F\n"


def write_loss(body, file="model.py", head=IMPORTS):
    """`body` sees the weights `w`, the data `x`, whose faulty form has a row of zeros, and `y = w * x`."""
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(f"{head}\n\ndef loss(w, x):\n    y = w * x\n{lines}\n")
    return Path(file)


def load(file):
    module = types.ModuleType("user_model")
    exec(compile(Path(file).read_bytes(), str(Path(file).absolute()), "exec"), module.__dict__)
    return module


def weights():
    return Weights(torch.tensor([0.9, 1.1, 0.7], dtype=torch.float64))


def incident_in(file, x=FAULTY, policy=None):
    linecache.clearcache()
    model, loss = weights(), load(file).loss
    return Guarded(model, policy).step(lambda: loss(model.w, x)).incident


def value_and_gradient(loss, x):
    w = weights().w
    value = loss(w, x)
    return value.detach(), torch.autograd.grad(value, w)[0]


def central_differences(loss, x):
    """The gradient by an oracle that has no backward pass."""
    w, steps = weights().w.detach(), 1e-6 * torch.eye(3, dtype=torch.float64)
    return torch.stack([(loss(w + step, x) - loss(w - step, x)).detach() / 2e-6 for step in steps])


def git_apply(diff):
    assert diff, "there is no patch"
    subprocess.run(["git", "apply"], input=diff if isinstance(diff, bytes) else diff.encode(), check=True)
