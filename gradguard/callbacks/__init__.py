"""The Lightning callback. No other part of gradguard imports Lightning."""

from gradguard.callbacks.callback import GradGuard

__all__ = ["GradGuard"]
