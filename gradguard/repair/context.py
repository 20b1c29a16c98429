"""What a rule is given: the run around a pass, and the pass itself."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard.diagnosis.batch_indices import BatchIndices
from gradguard.diagnosis.choice_watch import OperandHistory
from gradguard.diagnosis.culprits import Birth
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.graph import Call, NodeIndex
from gradguard.diagnosis.interception import Interceptor
from gradguard.diagnosis.reentrant import ReentrantBlocks
from gradguard.ops.magnitude import scan_with_sizes
from gradguard.policy import Policy
from gradguard.ranks import Ranks
from gradguard.records.incident import Site
from gradguard.repair.exposure import Exposure
from gradguard.repair.grid_check import GridCheck
from gradguard.repair.mending.mending_pass import Inert
from gradguard.repair.pass_report import PassReport
from gradguard.repair.permissions import Permissions
from gradguard.repair.plan import Plan
from gradguard.repair.rule import Rules

_Knowledge = TypeVar("_Knowledge")


class RunContext:
    """What stays the same for a whole run, and what passes have learnt about its code."""

    def __init__(self, policy: Policy, model: nn.Module, rules: Rules, ranks: Ranks, indices: BatchIndices) -> None:
        self.policy = policy
        self.model = model
        self.rules = rules
        self.ranks = ranks
        self.batch_indices = indices
        self.permissions = Permissions(policy, model)
        self.has_peers = ranks.size > 1
        """Whether other ranks run the same step."""
        self.is_sharded = _torch.any_sharded(model.parameters())

        self.memory: dict[Hashable, Any] = {}
        """What rules keep for this run that is no part of a plan, under keys of their own. Alike on all ranks."""
        self.operand_histories: dict[Site, OperandHistory] = {}
        """Of the operands of each ordering that this rank has traced."""
        self.grids = GridCheck()
        self.exposure = Exposure()
        self.blocks = ReentrantBlocks()

    def norm_of(self, tensors: Sequence[Tensor | None]) -> float:
        """The norm of tensors that are sharded as the weights are, or the same on every rank. A collective."""
        _, own_norms = scan_with_sizes([*map(_torch.local_part, tensors)])
        norms = self.ranks.gather(math.hypot(*own_norms))
        return math.hypot(*norms) if self.is_sharded else max(norms)


@dataclass
class Pass:
    """One batch's forward and backward pass."""

    plan: Plan
    context: RunContext
    parameters: list[Tensor]
    interceptor: Interceptor
    trace: ForwardTrace | None
    is_replay: bool
    """All ranks run a replay together, and so can run extra backward passes in it."""
    can_be_replayed: bool = True
    """False in a loop with no closure, which is also heard between its steps."""
    node_index: NodeIndex = field(default_factory=NodeIndex)
    report: PassReport = field(default_factory=PassReport)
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
        return set(faults) if self.can_be_replayed else self.context.exposure.among(faults, self.context.model)

    def lasting(self, kind: type[_Knowledge]) -> _Knowledge:
        """The one instance of this class among what is carried."""
        if kind not in self.carried:
            self.carried[kind] = kind()
        return self.carried[kind]
