"""What a pass needs to know of the run around it."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from gradguard.repair.permissions import Permissions
from gradguard.repair.registry import Registry


@dataclass(frozen=True)
class Scene:
    model: nn.Module
    parameters: list[Tensor]
    permissions: Permissions
    registry: Registry
    has_peers: bool
    """Whether other ranks run the same step."""
    is_sharded: bool
    is_compiled: bool
