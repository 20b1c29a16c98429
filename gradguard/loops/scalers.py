"""A `GradScaler` never calls an optimizer whose gradients are not finite, so the guard has to come before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard._torch import never_compiled


def tap_scalers(step: Callable[[Callable[..., Any], GradScaler, Optimizer], Any]) -> None:
    """Route each step that an enabled scaler is asked for to `step`, for good.

    `step` gets the plain method, and its two arguments. A step with a closure is left to the scaler.
    """
    plain = GradScaler.step

    @never_compiled
    @wraps(plain)
    def tapped(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled() or any(map(callable, (*args, *kwargs.values()))):
            return plain(self, optimizer, *args, **kwargs)
        return step(lambda scaler, stepped: plain(scaler, stepped, *args, **kwargs), self, optimizer)

    GradScaler.step = tapped  # type: ignore[method-assign]
