"""The flag that tells user code it is being run again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Replays:
    """Those that one thread is running, each inside the one before."""

    depth: int = 0
    listeners: list[Callable[[], None]] = field(default_factory=list)


_NONE = _Replays()
_running: list[_Replays] = []
_thread = threading.local()


def trains_by_itself() -> None:
    """Note that this thread takes steps of its own, so that another thread's replay is nothing to it."""
    if not hasattr(_thread, "replays"):
        _thread.replays = _Replays()


def _current() -> _Replays:
    """The replays that concern this thread.

    One that does not train works for the one that is replaying, as those do on which autograd runs backward hooks.
    """
    return getattr(_thread, "replays", None) or next(reversed(_running), _NONE)


def is_replaying() -> bool:
    """True while the guard repeats a forward or backward pass. Use it to keep a side effect from repeating."""
    if not _running:
        return False
    replays = _current()
    if replays.listeners and replays.depth == 1:  # any deeper, it is a probe within the replay that asks
        replays.listeners[-1]()
    return replays.depth > 0


def in_a_replay() -> bool:
    """The same for the guard's own code, whose asking says nothing about the user's."""
    return bool(_running) and _current().depth > 0


@contextmanager
def replaying() -> Iterator[None]:
    """Have `is_replaying` answer True meanwhile."""
    replays = _current()
    if replays is _NONE:
        replays = _Replays()
    replays.depth += 1
    _running.append(replays)
    try:
        yield
    finally:
        _running.remove(replays)
        replays.depth -= 1


@contextmanager
def questions_told_to(listener: Callable[[], None]) -> Iterator[None]:
    """Call this whenever the user's code asks `is_replaying`, in the replay that is running."""
    listeners = _current().listeners
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.pop()
