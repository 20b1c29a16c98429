"""A `GradScaler` never calls an optimizer whose gradients are not finite, so the guard has to come before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard._torch import never_compiled


def tap_scalers(step: Callable[[Callable[..., Any], GradScaler, Optimizer], Any]) -> None:
    """For good. `step` gets each step that an enabled scaler is asked for: the plain method, and its two arguments."""
    plain = GradScaler.step

    @never_compiled
    @wraps(plain)
    def tapped(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled() or any(map(callable, (*args, *kwargs.values()))):
            return plain(self, optimizer, *args, **kwargs)
        return step(lambda scaler, each: plain(scaler, each, *args, **kwargs), self, optimizer)

    GradScaler.step = tapped  # type: ignore[method-assign]
