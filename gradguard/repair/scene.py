"""What a rule is given: the run around a pass, and the pass itself."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard.diagnosis.choice_watch import Past
from gradguard.diagnosis.culprits import Birth
from gradguard.diagnosis.deliveries import Deliveries
from gradguard.diagnosis.graph import Call, Tape
from gradguard.diagnosis.interception import Interceptor
from gradguard.diagnosis.reentrant import ReentrantBlocks
from gradguard.diagnosis.trace import Trace
from gradguard.incident import Site
from gradguard.repair.exposure import Exposure
from gradguard.repair.findings import Findings
from gradguard.repair.mending import Inert
from gradguard.repair.permissions import Permissions
from gradguard.repair.plan import Plan
from gradguard.repair.preinstall import GridCheck
from gradguard.repair.registry import Registry

_Knowledge = TypeVar("_Knowledge")


@dataclass(frozen=True)
class Scene:
    """The same for a whole run."""

    model: nn.Module
    permissions: Permissions
    registry: Registry
    grids: GridCheck
    has_peers: bool
    """Whether other ranks run the same step."""
    is_sharded: bool
    rank: int = 0
    deliveries: Deliveries = field(default_factory=Deliveries)
    memory: dict[Hashable, Any] = field(default_factory=dict)
    """What rules have learnt in this run that is no part of a plan, under keys of their own. Alike on all ranks."""
    pasts: dict[Site, Past] = field(default_factory=dict)
    """Of the operands of each ordering that this rank has traced."""
    exposure: Exposure = field(default_factory=Exposure)
    blocks: ReentrantBlocks = field(default_factory=ReentrantBlocks)


@dataclass
class Pass:
    """One batch's forward and backward pass."""

    plan: Plan
    scene: Scene
    parameters: list[Tensor]
    interceptor: Interceptor
    trace: Trace | None
    is_replay: bool
    """All ranks run a replay together, and so can run extra backward passes in it."""
    can_be_replayed: bool = True
    """False in a loop with no closure, which is also heard between its steps."""
    tape: Tape = field(default_factory=Tape)
    findings: Findings = field(default_factory=Findings)
    inert: Inert = field(default_factory=dict)
    mended: dict[Call, Birth] = field(default_factory=dict)
    """The calls to report as mended, if the pass is traced."""
    carried: dict[type, Any] = field(default_factory=dict)
    """What it knows of tensors. The passes of a plain loop's step share it: one may use what another has made."""

    @property
    def hears_all(self) -> bool:
        return self.trace is not None or self.plan.heard_ops is None

    def exposed(self, faults: dict[Node, Call]) -> set[Node]:
        """Those of these faulty nodes that may be mended. Where there are replays, `GradientTests` alone decides."""
        return set(faults) if self.can_be_replayed else self.scene.exposure.among(faults, self.scene.model)

    def lasting(self, kind: type[_Knowledge]) -> _Knowledge:
        """The one instance of this class among what is carried."""
        if kind not in self.carried:
            self.carried[kind] = kind()
        return self.carried[kind]
