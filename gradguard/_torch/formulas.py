"""The settings of torch's own backward formulas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

running_node: Callable[[], Node | None] = torch._C._current_autograd_node
"""The node that the engine is running, from its first hook to its last."""


def scanned_dimension(node: Any) -> int:
    """The `dim` of a scan such as `cumprod`."""
    return (node._saved_dim + 2**63) % 2**64 - 2**63  # a negative one reads as unsigned
