"""Objects that other threads may be writing to. To rewind one would undo their work too."""

from __future__ import annotations

import sys
import threading
import traceback
from collections import deque
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradguard.state.python.code import UserCode

_SIGNS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)
_MOST_PARTS = 2000


def is_shared(attributes: dict[str, Any], code: UserCode) -> bool:
    """Whether an object holds a lock or a thread, while another thread is running the user's code."""
    if not any(type(value) in _SIGNS for value in attributes.values()):
        return False
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return any(code.is_running(frame) for top in others for frame, _ in traceback.walk_stack(top))


def parts_of(shared: Any, code: UserCode) -> dict[int, Any]:
    """By `id`: the object, and the containers, arrays and objects of the user's that its attributes lead to."""
    found: dict[int, Any] = {}
    pending = [shared]
    while pending and len(found) < _MOST_PARTS:
        value = pending.pop()
        kind = type(value)
        if id(value) in found or issubclass(kind, nn.Module | type):
            continue
        if code.defines(kind):
            found[id(value)] = value
            pending += getattr(value, "__dict__", {}).copy().values()
        elif issubclass(kind, dict | list | deque | set | np.ndarray | Tensor):
            found[id(value)] = value
    return found
