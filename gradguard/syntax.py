"""Parse the user's source while the user's program runs."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from gradguard.monkeypatch import collector_paused, fork_safe_lock

_lock = fork_safe_lock()


@contextmanager
def parsing() -> Iterator[None]:
    """Keep other threads from parsing meanwhile. Put it around `ast.parse` and `compile`.

    Python 3.11 counts a tree's depth for all threads together, and fails if a finalizer lets another thread parse.
    """
    with _lock, collector_paused, warnings.catch_warnings(action="ignore"):  # Python has already given those
        yield


def tree_of(source: str | bytes) -> ast.Module:
    """The syntax tree. It is empty for what is no Python, such as a notebook's magics."""
    with parsing():
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError):
            return ast.Module([], [])
