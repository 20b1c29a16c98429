"""The adapter to Lightning's spawn launcher, which hands back weights and metrics, but nothing of a callback."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

_waiting: WeakValueDictionary[int, Any] = WeakValueDictionary()


def expect_results(callback: Any) -> int:
    """The address to which a worker's copy of this callback is to send its history. Call in the main process."""
    _waiting[id(callback)] = callback
    return id(callback)


def send_results(trainer: Any, address: int, history: Any) -> None:
    """Have a worker's history go back with the launcher's results.

    The patch outlives `fit`, since the launcher collects afterwards; then the process ends.
    """
    launcher = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):
        plain = launcher.get_extra_results
        launcher.get_extra_results = lambda trainer: {**plain(trainer), "gradguard": _Parcel(address, history)}


class _Parcel:
    """A history that delivers itself when the main process unpickles it, since no hook of a callback runs there."""

    def __init__(self, address: int, history: Any) -> None:
        self._contents = address, history

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(address: int, history: Any) -> None:
    if address in _waiting:
        _waiting[address]._history = history
