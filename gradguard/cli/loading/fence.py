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


class _Stopped(BaseException):
    """Gets past any `except Exception` of the script's."""


@contextmanager
def fenced(project: Path) -> Iterator[None]:
    """Raises `ValueError`, with the line, in place of the first such deed."""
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
        lines = [each for each in traceback.walk_tb(stopped.__traceback__) if each[0].f_code.co_name == "<module>"]
        place = f"{lines[-1][0].f_code.co_filename}:{lines[-1][1]}" if lines else "the model's code"
        raise ValueError(
            f'loading {place} would {stopped}: put that under `if __name__ == "__main__":`, or in a function'
        ) from None
    finally:
        _projects.pop()


def _without_safetensors_saving() -> AbstractContextManager[None]:
    """Like `torch.save`, it writes from native code, which Python does not audit."""
    if find_spec("safetensors") is None:
        return nullcontext()
    return patched(import_module("safetensors.torch"), "serialize_file", partial(_stop, "save a file"))


def _stop(deed: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise _Stopped(deed)


@cache
def _listen() -> None:
    sys.addaudithook(_audit)  # which cannot be taken off


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _projects:
        return
    if event == "open":
        path = args[0] if args[2] & (os.O_WRONLY | os.O_RDWR) else None
    else:
        path = args[_CHANGES_A_FILE[event]] if event in _CHANGES_A_FILE else None
    if isinstance(path, str | bytes | os.PathLike) and not _is_scratch(path) and not _is_a_library_loading():
        _stop(f"change {os.fsdecode(path)}")
    if event in _STARTS_A_PROCESS and not _is_a_library_loading():
        _stop("start a process")


def _is_scratch(path: Any) -> bool:
    """Python's bytecode, a temporary file, or a cache such as the one that `from_pretrained` locks."""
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
    """An installed library may build a cache or ask the system something while it is imported."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and not is_local(frame.f_globals.get("__name__"))
