"""Patch a function of torch's for one thread, while others may be training under guards of their own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from gradguard.monkeypatch import patched


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class ThisThread:
    """The thread that makes it, along with those on which autograd runs a device's part of a backward pass."""

    def __init__(self) -> None:
        self._number = threading.get_ident()

    def is_running(self) -> bool:
        """Whether the caller is on one of those threads. Python knows autograd's own only as dummies."""
        if threading.get_ident() == self._number:
            return True
        return inside_backward() and isinstance(threading.current_thread(), threading._DummyThread)


def wrapped_for_this_thread(owner: object, name: str, wrapper: Callable[..., Any]) -> patched:
    """Route this thread's calls to `wrapper`, which gets the plain function and then the arguments."""
    thread = ThisThread()

    def call(*args: Any, **kwargs: Any) -> Any:
        plain = patch.underneath
        return wrapper(plain, *args, **kwargs) if thread.is_running() else plain(*args, **kwargs)

    patch = patched(owner, name, call)
    return patch
