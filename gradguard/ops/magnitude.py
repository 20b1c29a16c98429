"""The finite scan with a lower bar, at the same cost."""

from __future__ import annotations

import torch
from torch import Tensor

from gradguard.ops import finite

# The top two exponent bits are set from 2 ** 65 on, and in float64 from 2 ** 513 on: there a square overflows.
_HUGE = {
    torch.bfloat16: (2, 0x6000, 0x6000),
    torch.float32: (4, 0x6000_0000, 0x6000_0000),
    torch.float64: (8, 0x6000 << 48, 0x6000 << 48),
}
_TOOLS = finite.tools_for(_HUGE)


def all_modest(tensors: list[Tensor | None]) -> bool:
    """Like `all_finite`, but the native scan also refuses a finite value whose square is not."""
    return finite.scan(tensors, _TOOLS)
