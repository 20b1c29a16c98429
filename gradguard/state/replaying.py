"""The flag that tells user code it is being run again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Not thread-local: backward hooks run on the autograd engine's threads.
_depth = 0
_listeners: list[Callable[[], None]] = []


def is_replaying() -> bool:
    """True while the guard repeats a forward or backward pass. Use it to keep a side effect from repeating."""
    if _listeners and _depth == 1:  # any deeper, it is a probe within the replay that asks
        _listeners[-1]()
    return _depth > 0


def in_a_replay() -> bool:
    """The same for the guard's own code, whose asking says nothing about the user's."""
    return _depth > 0


@contextmanager
def replaying() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


@contextmanager
def questions_told_to(listener: Callable[[], None]) -> Iterator[None]:
    """Call this whenever the user's code asks `is_replaying`."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()
