"""The rule Dropped: put zero in place of a slope that is not finite, although the gradient depends on it.

It proves nothing, so it is off unless the policy accepts `approximate` repairs, and it is tried last.

It is also the shortest example of a rule. A rule has three parts:

1. A `Use`: the name under which a plan lists the call sites where the rule may act.
2. A `Rule`, which proposes such sites after a bad step, and words the incident. One instance serves all runs.
3. `Hooks`, which are made anew for each pass and do the work. A rule with a proof makes it there, on every pass.

A new rule also needs a place in `RULES`, in `rules/__init__.py`. `repair/rule.py` lists all that it may override.
"""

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
"""The site's singular slopes may be replaced by zero. Checkpoints store this name."""


class Dropped(Rule):
    """Gives up the part of the gradient that passes through singular elements, and keeps the rest of the step."""

    name = "dropped"
    fidelity = "approximate"
    uses = (_DROP,)

    def propose(self, search: SearchState) -> Plan:
        """Ask for the next replay to drop slopes at the calls whose non-finite gradient has reached a parameter."""
        return Plan.of(_DROP, search.singular)

    def apply(self, run: Pass) -> Hooks | None:
        """Take part in a pass, but only if its plan has a site for this rule."""
        return _DropSlopes(run) if run.plan[_DROP] else None

    def explain(self) -> str:
        """The reason that the incident gives for the repair."""
        return "the slope there is not finite, and the policy allows dropping it although it matters"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        """How to fix the source. Some of the culprits may have been repaired by other rules."""
        op = next(culprit.op for culprit in culprits if culprit.rule == self.name)
        return f"keep the operands of `{op}` off its singular point: the gradient there was only dropped"


class _DropSlopes(Hooks):
    """The rule at work in one pass."""

    def before_backward(self, backward: Backward) -> Fill | None:
        """Offer a fill: a function that the backward pass asks what to put in place of a singular slope."""
        if not backward.swapped:  # no node of this backward pass is being mended
            return None
        # A policy can accept a fidelity in one part of the model and not in another.
        allowed = backward.nodes_at(_DROP, Dropped.fidelity)

        def fill_with_zero(node: Node, index: int, gradient: Tensor, cotangents: Gradients) -> Tensor | None:
            if node not in allowed:
                return None  # declines, and leaves the gradient as it is
            return gradient.masked_fill(~gradient.isfinite(), 0)

        return fill_with_zero
