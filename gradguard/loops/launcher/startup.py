"""How `gradguard run` gets into the script's process, and into each Python that the script starts.

Nothing heavy is imported here: the script may set variables before it imports torch, or never import it.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradguard.loops.launcher.imports import AfterImport
from gradguard.loops.request import Request, requested
from gradguard.monkeypatch import fork_safe_lock

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from gradguard.loops.launcher.script import Script

_PROCESS = "GRADGUARD_RUN_PROCESS"  # holds the id of the script's first process
_MARK = "GRADGUARD_RUN_MARK"  # holds the path of a file that any other process makes when it has stepped
_NO_STEP = "no torch.optim optimizer took a step, so nothing was protected"


def arrange() -> None:
    """Set the environment so that each new Python calls `start`. Call just before this process becomes the script's."""
    import secrets
    import tempfile

    folder = os.path.join(os.path.dirname(__file__), "site")
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != folder]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others]) if any(others) else folder
    os.environ[_PROCESS] = str(os.getpid())
    os.environ[_MARK] = os.path.join(tempfile.gettempdir(), f"gradguard-{secrets.token_hex(8)}")


def start() -> None:
    """Under `gradguard run`, have the guard come in once the script imports torch or Hugging Face's Trainer."""
    if (request := requested()) is None:
        return
    actions: dict[str, Callable[[], None]] = {
        "torch": partial(_watch_optimizers, request),
        "transformers.trainer": partial(_protect_hugging_face, request),
    }
    # Lightning needs no action: its entry points ask for the request.
    guarded = {name: partial(_or_say_so, name, action) for name, action in actions.items()}
    AfterImport(guarded).install()
    if _is_the_first_process():
        atexit.register(_say_if_nothing_stepped, os.getpid())


def say(message: str) -> None:
    """Tell the user on stderr. It is not a warning, which many scripts silence."""
    print(f"GradGuard: {message}", file=sys.stderr, flush=True)


def _or_say_so(name: str, action: Callable[[], None]) -> None:
    """Run an action for the module of this name. If it fails, the user is told and the script goes on."""
    try:
        action()
    except Exception as error:
        say(f"what uses {name} may not be protected: {error!r}")


def _watch_optimizers(request: Request) -> None:
    """Hear of each optimizer that is made or steps. The rest of the guard is imported only once one is made."""
    from gradguard._torch import never_compiled, tap_backward_passes, tap_optimizers

    scripts: list[Script] = []  # at most one
    starting = fork_safe_lock()

    def start_script() -> None:
        scripts.append(import_module("gradguard.loops.launcher.script").Script(request))

    def made(optimizer: Optimizer) -> None:
        with starting:
            if not scripts:
                _or_say_so("torch", start_script)
        if scripts:
            scripts[0].meet(optimizer)

    @never_compiled
    def step(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return scripts[0].step(plain, *args, **kwargs) if scripts else plain(*args, **kwargs)

    def after_backward(roots: tuple[Any, ...], accumulates: bool, _: int) -> None:
        if accumulates and not _has_stepped:
            _or_say_so("torch", partial(_say_if_others_step, roots, bool(scripts)))

    tap_optimizers(made, step)
    tap_backward_passes(after_backward)


def _say_if_others_step(roots: tuple[Any, ...], has_an_optimizer: bool) -> None:
    """Tell the user if the weights behind a backward pass are trained by something that is no torch optimizer."""
    from gradguard.loops.launcher.other_optimizers import why_unprotected

    if reason := why_unprotected(roots, has_an_optimizer):
        say(f"this run is not protected: {reason}")
        note_a_step()  # so that nothing more is said at exit


def _protect_hugging_face(request: Request) -> None:
    import_module("gradguard.loops.huggingface").protect_all_trainers(request)


def _is_the_first_process() -> bool:
    return os.environ.get(_PROCESS) == str(os.getpid())


_has_stepped = False


def note_a_step() -> None:
    """Note that some optimizer has stepped. A process that only starts others learns of that from an empty file."""
    global _has_stepped
    if not _has_stepped and not _is_the_first_process():
        with suppress(OSError, KeyError), open(os.environ[_MARK], "x"):
            pass
    _has_stepped = True


def _say_if_nothing_stepped(process: int) -> None:
    if os.getpid() != process:  # a fork inherits the handlers of `atexit`
        return
    try:
        os.remove(os.environ[_MARK])
    except (OSError, KeyError):
        if not _has_stepped and not hasattr(sys, "last_value"):  # a traceback says enough
            say(_NO_STEP)
