"""This rank's record of recent steps. A healthy step only appends to it; all sorting out waits for an incident."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor
from torch.optim import Optimizer

from gradguard.core.readout import Readout
from gradguard.diagnosis.growth import Point
from gradguard.state.step_record import Loss

_STEPS = 256

_Entry = tuple[int, Any, float, float, list[float], float]
"""A step's number, scheduled rate, rate factor, loss, gradient norms and loss scale. A plain tuple is cheapest."""


class RecentSteps:
    def __init__(self) -> None:
        self._entries = WeakKeyDictionary[Optimizer, deque[_Entry]]()  # a script may be done with one
        self._latest_owner: Callable[[], Optimizer | None] = lambda: None
        self.not_taken = deque[int](maxlen=_STEPS)

    def note(
        self, number: int, optimizer: Optimizer, lr_factor: float, losses: Readout | list[Any], norms: list[float]
    ) -> None:
        """Add a step, after its scan. A plain list is for losses that are on the host, and have no scale."""
        if type(losses) is list and len(losses) == 1 and losses[0] is not None and not losses[0].ndim:
            loss = losses[0].item()
            scale = 1.0
        else:
            loss, scale = _read(losses)
        rate = optimizer.param_groups[0].get("lr")
        if type(rate) is not float and isinstance(rate, Tensor):
            rate = rate.clone()  # schedulers write into it, and reading it would wait for the device
        if self._latest_owner() is not optimizer:
            self._latest_owner = ref(optimizer)  # which spares most steps the look-up
            self._latest = self._entries.setdefault(optimizer, deque(maxlen=_STEPS))
        self._latest.append((number, rate, lr_factor, loss, norms, scale))

    def points(self, optimizer: Optimizer) -> list[Point]:
        """This optimizer's recent steps. A repaired step was noted twice, and its later entry counts."""
        latest = {entry[0]: entry for entry in self._entries.get(optimizer, ())}
        not_taken = set(self.not_taken)
        return [
            Point(step, math.nan if rate is None else float(rate) * factor, loss, norms, scale, step not in not_taken)
            for step, rate, factor, loss, norms, scale in latest.values()
        ]

    def forget_from(self, number: int) -> None:
        """Drop this step and later ones, which a rollback has undone."""
        for entries in self._entries.values():
            while entries and entries[-1][0] >= number:
                entries.pop()


def _read(losses: Readout | list[Loss]) -> tuple[float, float]:
    readout = losses if isinstance(losses, Readout) else Readout(losses, None)
    return readout.loss, readout.scale or math.nan
