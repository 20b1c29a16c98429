"""Lower the learning rate for good, whatever sets it.

Some schedulers compute each rate afresh, and would undo a change to `lr`; others multiply the last one, and would
compound a change that was repeated. So `lr` is lower only while the optimizer updates, and no scheduler sees that.
"""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

LR_FACTOR = "gradguard_lr_factor"
"""A key in each parameter group, so that it is saved and loaded with the optimizer."""


def factor_of(optimizer: Optimizer, default: float) -> float:
    """By how much rollbacks have lowered its rate. `default` is for one that has lost the key, or is new."""
    return optimizer.param_groups[0].get(LR_FACTOR, default)


def set_factor(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group[LR_FACTOR] = factor


class LoweredRates:
    """Multiplies each group's rate by a factor, until the optimizer has stepped or until `restore`."""

    def __init__(self, optimizer: Optimizer, factor: float) -> None:
        self._plain = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        self._hook = optimizer.register_step_post_hook(self._put_back)
        for group, rate in self._plain:
            group["lr"] = rate * factor

    def _put_back(self, *_: Any) -> None:
        for group, rate in self._plain:
            group["lr"] = rate
        self._plain = []

    def restore(self) -> None:
        self._put_back()
        self._hook.remove()
