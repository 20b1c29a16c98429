"""What the source says of a value that Python reads from a tensor."""

import runpy
import textwrap
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from gradguard.diagnosis import python_reads
from gradguard.diagnosis.python_reads import Fate

FATES = {
    Fate.SHOWN: [
        "print(f'{item():.2f}')",
        "self.log('error', score(item()) if a else 0)",
        "total = 0\ntotal += item() * 2\nprint(total / 3)",
        "values = []\nvalues.append(item())\nlogger.info('%s', mean(values))",
        "metrics = {'a': item()}\nfor name, value in metrics.items():\n    self.log(name, value)",
        "def inner():\n    return [item() for _ in 'a']\nprint(inner())",
        "value = (\n    item\n    .__call__()\n)\nprint(value)",
    ],
    Fate.STORED: [
        "self.outputs.append(item())",
        "self.last = item()",
        "meter.update(item(), 3)",
        "return {'loss': a, 'score': score(item())}",
        "total = item()\na.step()\nif total < 1:\n    pass",
        "global best\nbest = item()",
    ],
    Fate.TRAINED: ["return a, item()", "loss = a * item()\nloss.backward()", "return {'loss': a * item()}"],
    Fate.DECIDES: [
        "if item() > 1:\n    pass",
        "value = sqrt(item())\nother = [value]\nwhile other[0] is None:\n    pass",
        "self.last = item()\nassert self.last",
        "meter.update(item())\nif meter.mean:\n    pass",
        "return a if item() else b",
        "return [a, b][item()]",
        "pick(a, b, item()).backward()",
        "def inner():\n    return item()\nif inner():\n    pass",
        "for _ in range(item()):\n    a.backward()",
        "return min([a, b], key=lambda each: item())",
        "a.backward()\nself.clip(a, min(1, 1 / item()))\na.step()",
        "self.rate = 0.1 if item() > 1 else 0.2",
        "exec('item()')",
    ],
}


@pytest.mark.parametrize(("fate", "body"), [(fate, body) for fate, bodies in FATES.items() for body in bodies])
def test_the_fate_of(fate, body):
    found = []
    # Functions in the guard's name stand in for torch's reader, and for a trainer.
    guard = {"__name__": "gradguard.stand_in", "found": found, "ask": python_reads.fate_of_this_read}
    exec("def item(): found.append(ask()); return 1\ndef train(step): step()", guard)
    names = {name: MagicMock() for name in ("self", "a", "b", "logger", "meter", "score", "mean", "sqrt", "pick")}
    Path("step.py").write_text(f"def step():\n{textwrap.indent(body, '    ')}\n")
    guard["train"](runpy.run_path(str(Path("step.py").absolute()), {**names, "item": guard["item"]})["step"])
    assert set(found) == {fate}
