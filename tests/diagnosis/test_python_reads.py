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
        "print(f'{read():.2f}')",
        "self.log('error', score(read()) if a else 0)",
        "total = 0\ntotal += read() * 2\nprint(total / 3)",
        "values = []\nvalues.append(read())\nlogger.info('%s', mean(values))",
        "metrics = {'a': read()}\nfor name, value in metrics.items():\n    self.log(name, value)",
        "def inner():\n    return [read() for _ in 'a']\nprint(inner())",
        "value = (\n    read\n    .__call__()\n)\nprint(value)",
    ],
    Fate.STORED: [
        "self.outputs.append(read())",
        "self.last = read()",
        "meter.update(read(), 3)",
        "return {'loss': a, 'score': score(read())}",
        "total = read()\na.step()\nif total < 1:\n    pass",
        "global best\nbest = read()",
    ],
    Fate.TRAINED: ["return a, read()", "loss = a * read()\nloss.backward()", "return {'loss': a * read()}"],
    Fate.DECIDES: [
        "if read() > 1:\n    pass",
        "value = sqrt(read())\nother = [value]\nwhile other[0] is None:\n    pass",
        "self.last = read()\nassert self.last",
        "meter.update(read())\nif meter.mean:\n    pass",
        "return a if read() else b",
        "return [a, b][read()]",
        "pick(a, b, read()).backward()",
        "def inner():\n    return read()\nif inner():\n    pass",
        "for _ in range(read()):\n    a.backward()",
        "return min([a, b], key=lambda each: read())",
        "a.backward()\nself.clip(a, min(1, 1 / read()))\na.step()",
        "self.rate = 0.1 if read() > 1 else 0.2",
        "exec('read()')",
    ],
}


@pytest.mark.parametrize(("fate", "body"), [(fate, body) for fate, bodies in FATES.items() for body in bodies])
def test_the_fate_of(fate, body):
    found = []
    # Functions in the guard's name stand in for torch's reader, and for a trainer.
    guard = {"__name__": "gradguard.stand_in", "found": found, "ask": python_reads.fate_of_this_read}
    exec("def read(): found.append(ask()); return 1\ndef train(step): step()", guard)
    names = {name: MagicMock() for name in ("self", "a", "b", "logger", "meter", "score", "mean", "sqrt", "pick")}
    Path("step.py").write_text(f"def step():\n{textwrap.indent(body, '    ')}\n")
    guard["train"](runpy.run_path(str(Path("step.py").absolute()), {**names, "read": guard["read"]})["step"])
    assert set(found) == {fate}
