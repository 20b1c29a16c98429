"""A step's loss and gradient norm, and whether they are outliers."""

from __future__ import annotations

import math
from collections import deque

import torch
from torch import Tensor

from gradguard.policy import SpikePolicy
from gradguard.step import Step

_ENOUGH_STEPS = 20
_LEAST_SPREAD = 0.01  # of the mean, or a flat curve would make any change a spike


def measure(step: Step, wait: bool = False) -> Tensor:
    """The loss and the norm of this rank's gradients. Without `wait`, read them only after the scan's host sync."""
    gradients = [each.coalesce().values() if each.is_sparse else each for each in step.gradients()]
    device = gradients[0].device if gradients else torch.device("cpu")
    loss = sum((each.float().mean().to(device) for each in step.window.losses if each is not None), torch.tensor(0.0))
    # Half precision would overflow long before the gradients do.
    widened = [each.float() if each.dtype.itemsize < 4 else each for each in gradients]
    norm = torch.nn.utils.get_total_norm(widened).to(device)
    if step.scaler is not None:
        norm = norm / step.scaler.scale(torch.ones((), device=device))
    return torch.stack([loss.to(device).float(), norm.float()]).to(
        "cpu", non_blocking=device.type == "cuda" and not wait
    )


class SpikeWatch:
    def __init__(self, policy: SpikePolicy) -> None:
        self._policy = policy
        self._recent = {name: deque[float](maxlen=policy.window) for name in ("loss", "gradient norm")}

    def judge(self, loss: float, gradient_norm: float) -> str | None:
        """Take in a step's values. Returns what stands out, if anything does."""
        found = []
        for (name, recent), value in zip(self._recent.items(), (loss, gradient_norm), strict=True):
            if len(recent) >= min(max(self._policy.window // 2, 2), _ENOUGH_STEPS):
                mean = sum(recent) / len(recent)
                variance = sum((each - mean) ** 2 for each in recent) / (len(recent) - 1)
                spread = max(variance**0.5, _LEAST_SPREAD * abs(mean))
                limit = mean + self._policy.sigmas * spread
                if spread and value > limit:
                    found.append(f"the {name} is {value:.3g}, where recent steps had {mean:.3g} ± {spread:.2g}")
                    value = limit  # a lasting rise becomes the norm by degrees, and one spike hides no other
            if math.isfinite(value):
                recent.append(value)
        return "; ".join(found) or None
