"""Python imports this as it starts, in each process under `gradguard run`, which puts its folder on PYTHONPATH."""

import importlib.util
import os
import sys


def _start() -> None:
    """Step out of `sys.path`, run any other `sitecustomize`, and then start the launcher."""
    here = os.path.dirname(__file__)
    sys.path[:] = (entry for entry in sys.path if entry != here)
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):  # the one that this hides
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)
        if importlib.util.find_spec("gradguard"):  # the script may start another Python, which lacks it
            importlib.import_module("gradguard.loops.launcher.startup").start()
        elif os.environ.get("GRADGUARD_RUN_PROCESS") == str(os.getpid()):
            print("GradGuard: this run is not protected, since gradguard is not installed", file=sys.stderr)


_start()
