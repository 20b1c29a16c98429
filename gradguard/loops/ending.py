"""A plain loop has no moment at which it ends, so its run ends with its optimizer or its process."""

from __future__ import annotations

import os
import sys
import weakref
from pathlib import Path

from gradguard.core.boundary import survived
from gradguard.core.counters import Counters


def end_with(owner: object, counters: Counters, log_folder: Path) -> None:
    """Record the end of the run when `owner` is collected or the process exits, with any error that has caused that."""
    earlier = _uncaught_error()

    def end() -> None:
        if os.path.exists(log_folder):  # one that was moved or deleted since must not come back
            error = _uncaught_error()
            with survived():
                counters.end(None if error is earlier else error)

    weakref.finalize(owner, end)


def _uncaught_error() -> BaseException | None:
    """The error that is ending the process. None at a prompt or in a notebook, where it may be any later command's."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
