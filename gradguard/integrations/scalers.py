"""A `GradScaler` never calls an optimizer whose gradients are not finite, so the guard has to come before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard._torch import never_compiled


def tap_scalers(step: Callable[[GradScaler, Optimizer, Callable[[], Any]], Any]) -> None:
    """For good. `step` gets each step that an enabled scaler is asked for, and a function that takes it."""
    plain = GradScaler.step

    @never_compiled
    @wraps(plain)
    def tapped(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        update = partial(plain, self, optimizer, *args, **kwargs)
        has_closure = any(map(callable, (*args, *kwargs.values())))
        return step(self, optimizer, update) if self.is_enabled() and not has_closure else update()

    GradScaler.step = tapped  # type: ignore[method-assign]
