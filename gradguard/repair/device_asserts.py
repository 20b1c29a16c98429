"""On CUDA, `binary_cross_entropy` asserts that its operands lie in [0, 1]. A NaN fails that, and ends the process.

The kernel itself is wrapped, so TorchScript and compiled graphs are covered, and the backward pass is torch's own.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from gradguard import _torch

# Torch's numbers for the values of `reduction`.
_NO_REDUCTION = 0
_MEAN = 1


def installed() -> AbstractContextManager[None]:
    """A context in which CUDA's kernel gives NaN instead of asserting."""
    return installed_for("CUDA") if torch.backends.cuda.is_built() else nullcontext()


def installed_for(dispatch_key: str) -> AbstractContextManager[None]:
    """The same, for the backend of this name."""
    return _torch.kernel_wrapped(torch.ops.aten.binary_cross_entropy.default, dispatch_key, _binary_cross_entropy)


def _binary_cross_entropy(
    kernel: Callable[..., Tensor], input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """NaN where an operand is not finite, and otherwise the kernel's result bit for bit. Never waits for the device."""
    loss = kernel(input.nan_to_num(0.5, 0.5, 0.5), target.nan_to_num(0.5, 0.5, 0.5), weight, reduction)
    total = input.squeeze() + target.squeeze()  # which is how the kernel lines them up
    zero_or_nan = total - total
    # Subtracted, because adding zero would turn a loss of -0.0 into 0.0.
    return loss.sub_(zero_or_nan.view_as(loss) if reduction == _NO_REDUCTION else zero_or_nan.sum())
