"""Stop code that is being loaded as soon as it trains, saves or starts a process."""

from __future__ import annotations

import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradguard.monkeypatch import patched
from gradguard.state.python.code import is_local

_STARTS_A_PROCESS = frozenset({"subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn"})
_CHANGES_A_FILE = {"os.remove": 0, "os.truncate": 0, "shutil.rmtree": 0, "os.rename": 1, "sqlite3.connect": 0}
"""Python's audit events, with the place of the path among their arguments."""

_projects: list[Path] = []
"""The project of each open fence. While there is none, the audit hook does nothing."""


class _Stopped(BaseException):
    """Ends the loading. As a `BaseException`, it gets past any `except Exception` of the script's."""


@contextmanager
def fenced(project: Path) -> Iterator[None]:
    """Within this, code that would train, change a file or start a process raises `ValueError`, with its line."""
    _listen()
    _projects.append(project.resolve())
    try:
        with (
            patched(torch.autograd, "backward", partial(_stop, "train")),
            patched(torch, "save", partial(_stop, "save a file")),
            register_optimizer_step_pre_hook(partial(_stop, "train")),
            _without_safetensors_saving(),
        ):
            yield
    except _Stopped as stopped:
        place = _top_level_place(stopped)
        raise ValueError(
            f'loading {place} would {stopped}: put that under `if __name__ == "__main__":`, or in a function'
        ) from None
    finally:
        _projects.pop()


def _top_level_place(stopped: _Stopped) -> str:
    """`file:line` of the innermost top-level statement that was running."""
    place = "the model's code"
    for frame, line in traceback.walk_tb(stopped.__traceback__):
        if frame.f_code.co_name == "<module>":
            place = f"{frame.f_code.co_filename}:{line}"
    return place


def _without_safetensors_saving() -> AbstractContextManager[None]:
    """Stop a save by safetensors. Like `torch.save`, it writes from native code, which Python does not audit."""
    if find_spec("safetensors") is None:
        return nullcontext()
    return patched(import_module("safetensors.torch"), "serialize_file", partial(_stop, "save a file"))


def _stop(attempt: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise _Stopped(attempt)


@cache
def _listen() -> None:
    """Add the audit hook, once."""
    sys.addaudithook(_audit)  # which cannot be taken off


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Stop an audited event that changes a file or starts a process, while a fence is open."""
    if not _projects:
        return
    path = _path_changed_by(event, args)
    if isinstance(path, str | bytes | os.PathLike) and not _is_scratch(path) and not _is_a_library_loading():
        _stop(f"change {os.fsdecode(path)}")
    if event in _STARTS_A_PROCESS and not _is_a_library_loading():
        _stop("start a process")


def _path_changed_by(event: str, args: tuple[Any, ...]) -> Any:
    """The path or file descriptor that this audit event would change; None if it changes no file."""
    if event == "open":
        is_for_writing = args[2] & (os.O_WRONLY | os.O_RDWR)
        return args[0] if is_for_writing else None
    if event in _CHANGES_A_FILE:
        return args[_CHANGES_A_FILE[event]]
    return None


def _is_scratch(path: Any) -> bool:
    """Whether it may be written: Python's bytecode, a temporary file, or a cache such as `from_pretrained` locks."""
    real = Path(os.fsdecode(path)).resolve()
    if real.name == ":memory:":
        return True
    if "__pycache__" in real.parts or ".cache" in real.parts or real.is_relative_to("/dev"):
        return True
    if (hub := os.environ.get("HF_HOME")) and real.is_relative_to(hub):
        return True
    return real.is_relative_to(_temporary_folder()) and not real.is_relative_to(_projects[-1]) and not _is_filled(real)


def _is_filled(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def _temporary_folder() -> Path:
    return Path(tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")).resolve()  # `gettempdir` would write a file


def _is_a_library_loading() -> bool:
    """Whether the innermost running import is of an installed library, which may build a cache or ask the system."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and not is_local(frame.f_globals.get("__name__"))
