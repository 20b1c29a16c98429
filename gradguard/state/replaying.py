"""The flag that tells user code it is being run again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

# Not thread-local: backward hooks run on the autograd engine's threads.
_depth = 0


def is_replaying() -> bool:
    """True while the guard repeats a forward or backward pass. Use it to keep a side effect from repeating."""
    return _depth > 0


@contextmanager
def replaying() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
