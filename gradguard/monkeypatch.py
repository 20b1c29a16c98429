"""Attribute patches that always come off."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any


def fork_safe_lock() -> threading.RLock:
    """A lock that a loader's worker never finds held by a thread that it does not have."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


_INHERITED = object()
_SHARED = (type, ModuleType)
_lock = fork_safe_lock()
_on_shared_owners: list[patched] = []
"""In the order in which they went on. Two threads, or two guards, need not take theirs off in reverse."""


class patched:
    """Set `owner.name` for a while. An attribute that was inherited is inherited again afterwards."""

    __slots__ = ("_inherited", "_name", "_owner", "_previous", "_replacement")

    def __init__(self, owner: object, name: str, replacement: object) -> None:
        self._owner = owner
        self._name = name
        self._replacement = replacement

    @property
    def underneath(self) -> Any:
        """What it covers just now. A replacement must ask at each call, since other threads' patches come and go."""
        return self._inherited if self._previous is _INHERITED else self._previous

    def __enter__(self) -> None:
        if not isinstance(self._owner, _SHARED):
            return self._put_on()
        with _lock:
            self._put_on()
            _on_shared_owners.append(self)

    def __exit__(self, *_: object) -> None:
        if not isinstance(self._owner, _SHARED):
            return self._take_off()
        with _lock:
            later = _on_shared_owners[_on_shared_owners.index(self) + 1 :]
            _on_shared_owners.remove(self)
            if cover := _lowest(later, self._owner, self._name):
                # A later patch is still on. It stays, and now covers what this one did.
                cover._inherited = self._inherited
                cover._previous = self._previous
            else:
                self._take_off()

    def _put_on(self) -> None:
        self._previous = vars(self._owner).get(self._name, _INHERITED)
        self._inherited = getattr(self._owner, self._name) if self._previous is _INHERITED else None
        setattr(self._owner, self._name, self._replacement)

    def _take_off(self) -> None:
        if self._previous is _INHERITED:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._previous)


class _CollectorPause:
    """Keeps the garbage collector, and so finalizers, from running. Several threads may be inside at once."""

    def __init__(self) -> None:
        self._depth = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with _lock:
            if not self._depth:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._depth -= 1
            if not self._depth and self._was_enabled:
                gc.enable()


collector_paused = _CollectorPause()


def _lowest(patches: list[patched], owner: object, name: str) -> patched | None:
    """The earliest of these patches that is on this attribute."""
    return next((patch for patch in patches if patch._owner is owner and patch._name == name), None)


def wrap_for_good(owner: ModuleType, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace a module's function with `wrap(function)`, underneath any patches, so that it outlasts them."""
    with _lock:
        if patch := _lowest(_on_shared_owners, owner, name):
            patch._previous = wrap(patch._previous)
        else:
            setattr(owner, name, wrap(getattr(owner, name)))


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Route a method's calls to a function that gets the plain method, and then the arguments."""
    plain = getattr(owner, name)
    replacement = _Wrapper(wrapper, plain)
    vars(replacement).update(getattr(plain, "__dict__", {}))  # schedulers look for their mark on an optimizer's `step`
    return patched(owner, name, replacement)


class _Wrapper(partial[Any]):
    """A wrapper bound to the plain method, which stands in that method's place."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner gets the plain method, and nothing of the guard."""
        return partial, (self.args[-1],)
