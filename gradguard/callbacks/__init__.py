"""The Lightning callback. No other part of gradguard imports Lightning."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradguard.callbacks.callback import GradGuard

__all__ = ["GradGuard"]


def __getattr__(name: str) -> Any:
    """Import the callback on demand, because every Trainer imports `factory`, whether or not it wants a guard."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("gradguard.callbacks.callback"), name)
