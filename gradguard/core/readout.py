"""Read a step's loss and its scale without a wait of their own for the device."""

from __future__ import annotations

import math
from contextlib import suppress

import torch
from torch import Tensor
from torch.amp import GradScaler

from gradguard.state.step_record import Loss


class Readout:
    """On the host they are read at once. On an accelerator they ride with the scan, which returns only norms."""

    def __init__(self, losses: list[Loss], scaler: GradScaler | None) -> None:
        self.loss = math.nan
        self.scale = 1.0
        self.riders: list[Tensor] = []
        """For the scan: the loss's part above zero, its part below, and any scale."""
        with suppress(Exception):  # a chart is not worth a step
            means = [loss.mean() if loss.dim() else loss for loss in losses if loss is not None]
            if not means:
                return
            if all(mean.is_cpu for mean in means):
                self.loss = sum(mean.item() for mean in means)
                self.scale = scaler.get_scale() if scaler else 1.0
                return
            total = sum(means[1:], means[0]).float()
            scale = [scaler.scale(torch.ones_like(total))] if scaler else []
            self.riders = [total.clamp(min=0), total.clamp(max=0), *scale]

    def alight(self, norms: list[float]) -> None:
        """Take the loss and the scale from norms that end with the riders'."""
        if self.riders and norms:
            above, below, *scale = norms[-len(self.riders) :]
            self.loss = above - below
            self.scale = math.prod(scale)
