"""Write a large file so that it appears whole or not at all, and a kill leaves no remains."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

_UNFINISHED = ".partial"
_ABANDONED_SECONDS = 60  # a live writer, of another run in the same folder, touches its file more often
_OPEN_FILES = Path("/proc/self/fd")


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a temporary file, whose path it is given, and then put that at `path`."""
    _remove_abandoned(path.parent)
    if _written_without_a_name(path, write):
        return
    unfinished = path.with_suffix(_UNFINISHED)
    try:
        write(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _written_without_a_name(path: Path, write: Callable[[Path], object]) -> bool:
    """Write to a file that gets its name only at the end. Returns whether that worked.

    Linux frees such a file when its process dies. Other systems, and some file systems, have none.
    """
    if not hasattr(os, "O_TMPFILE") or not _OPEN_FILES.is_dir():
        return False
    with ExitStack() as stack:
        try:
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            return False
        stack.callback(os.close, descriptor)
        nameless = _OPEN_FILES / str(descriptor)
        write(nameless)
        with suppress(OSError):
            os.link(nameless, path, src_dir_fd=descriptor)  # without a descriptor, Python would link the symlink
            return True
    return False


def _remove_abandoned(folder: Path) -> None:
    """Delete the unfinished files that killed processes have left."""
    for file in folder.glob(f"*{_UNFINISHED}"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                file.unlink()
