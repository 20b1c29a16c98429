"""Run each of the given scripts in a fork of this process, so that they share its imports.

A script gets a folder of its name, in which its output and its exit status are left.
"""

import gc
import os
import runpy
import sys
from pathlib import Path

import torch

import gradguard.loops.launcher.script  # noqa: F401 (loading it starts no guard)

torch.compiler.disable(print)  # each optimizer would import the compiler
gc.freeze()  # or each fork would copy all of this memory to collect it

for script in map(Path, sys.argv[1:]):
    (folder := Path(script.stem)).mkdir()
    if child := os.fork():
        (folder / "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        continue
    os.chdir(folder)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv, sys.path[0] = [str(script)], str(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    break
