"""The rule Dropped: zero for a singular slope, although it matters."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node

from gradguard.diagnosis.backward_trace import Gradients
from gradguard.records.incident import Culprit
from gradguard.repair.backward import Backward
from gradguard.repair.context import Pass
from gradguard.repair.mending.mending_pass import Fill
from gradguard.repair.plan import Plan, Use
from gradguard.repair.rule import Hooks, Rule, SearchState

_DROP = Use("dropped")


class Dropped(Rule):
    name, fidelity, uses = "dropped", "approximate", (_DROP,)

    def propose(self, search: SearchState) -> Plan:
        return Plan.of(_DROP, search.singular)

    def apply(self, run: Pass) -> Hooks | None:
        return _Dropping(run) if run.plan[_DROP] else None

    def explain(self) -> str:
        return "the slope there is not finite, and the policy allows dropping it although it matters"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        op = next(each.op for each in culprits if each.rule == self.name)
        return f"keep the operands of `{op}` off its singular point: the gradient there was only dropped"


class _Dropping(Hooks):
    def before_backward(self, backward: Backward) -> Fill | None:
        if not backward.swapped:
            return None
        allowed = backward.nodes_at(_DROP, Dropped.fidelity)

        def zero(node: Node, index: int, gradient: Tensor, cotangents: Gradients) -> Tensor | None:
            return gradient.masked_fill(~gradient.isfinite(), 0) if node in allowed else None

        return zero
