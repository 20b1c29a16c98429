"""The rule Immaterial, and the hooks that make its proof when the backward pass meets a singular slope."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard._torch import Edge
from gradguard.diagnosis.backward_trace import Gradients
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Heard, Invocation
from gradguard.diagnosis.recording import Entry, Recording
from gradguard.diagnosis.sites import call_site
from gradguard.records.incident import Culprit
from gradguard.records.reasons import Reason
from gradguard.repair.backward import Backward
from gradguard.repair.context import Pass
from gradguard.repair.mending.mending_pass import Fill
from gradguard.repair.plan import Plan, Use
from gradguard.repair.rule import Hooks, Rule, SearchState
from gradguard.rules.immaterial import refusals
from gradguard.rules.immaterial.beside import Beside, SingularSlope
from gradguard.rules.immaterial.effect import Effect
from gradguard.rules.immaterial.precision import OutOfReach, slope_overflowed
from gradguard.state.module_tree import preserved
from gradguard.state.replaying import replaying

_PROVE = Use("immaterial", hears_all=True)
"""The site's singular slopes may be replaced by zero. Every call is heard, so that it can be run beside the point."""
_DISABLED = Reason("needs_convention", "the slope is infinite or undefined, and the policy accepts exact repairs only")


class Immaterial(Rule):
    """Puts zero in place of a singular slope, where any other value would give the same gradient."""

    name = "immaterial"
    fidelity = "convention"
    uses = (_PROVE,)

    def propose(self, search: SearchState) -> Plan:
        return Plan.of(_PROVE, search.singular)

    def apply(self, run: Pass) -> Hooks | None:
        return _Proving(run) if run.plan[_PROVE] else None

    def explain(self) -> str:
        return "the slope there is infinite or undefined, but no value in its place changes the gradient"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        op = next(culprit.op or "" for culprit in culprits if culprit.rule == self.name)
        by_hand = f"keep `{op}` off its singular point: `where(ok, f(where(ok, x, safe)), limit)`"
        if op.rstrip("_") in ("sqrt", "pow"):
            return f"use `torch.linalg.vector_norm` or `std`, or {by_hand}"
        return by_hand

    def hint_if_disabled(self, search: SearchState) -> Reason | None:
        return _DISABLED if search.singular else None


class _Proving(Hooks):
    """Records the calls of one forward pass, and tests each singular slope that backward meets at the plan's sites."""

    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._recording = run.lasting(Recording)
        self._recording.note_weights(run.context.model.parameters())
        self._entry: Entry | None = None
        """The recording's entry for the call that is running."""

    def overhear(self, heard: Heard) -> Callable[[Any], None] | None:
        if self.run.interceptor.recomputing:
            return None
        plan = self.run.plan
        is_at_a_site = heard.op in plan.ops and call_site(heard.op) in plan[_PROVE]
        entry = self._entry = self._recording.before(heard, is_at_a_site)
        return None if entry is None else partial(self._recording.after, entry, heard)

    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        if call.site in self.run.plan[_PROVE] and not self.run.interceptor.recomputing:
            call.entry = self._entry

    def before_backward(self, backward: Backward) -> Fill | None:
        if not backward.swapped:
            return None
        allowed = backward.nodes_at(_PROVE, Immaterial.fidelity) & backward.swapped
        return partial(self._zero, backward, allowed) if allowed else None

    def _zero(
        self, backward: Backward, allowed: set[Node], node: Node, index: int, gradient: Tensor, cotangents: Gradients
    ) -> Tensor | None:
        """The fill: the gradient with zero for its singular elements. None if the proof fails."""
        if node not in allowed:
            return None
        slope = SingularSlope(node, index, ~gradient.isfinite())
        with ExitStack() as stack:
            if self.run.interceptor.saw_checkpoint:  # a node that is probed runs its block again
                stack.enter_context(replaying())
                stack.enter_context(preserved(self.run.context.model))
            try:
                refusal = self._why_not_zero(backward, slope, gradient.dtype, cotangents)
            except OutOfReach:
                refusal = refusals.NEEDS_OTHER_RANKS
        if refusal:
            self.run.report.refusals.append(refusal)
            return None
        return gradient.masked_fill(slope.mask, 0)

    def _why_not_zero(
        self, backward: Backward, slope: SingularSlope, dtype: torch.dtype, cotangents: Gradients
    ) -> Reason | None:
        """Make the proof, and return the refusal of the first test that fails."""
        request = backward.request
        node = slope.node
        if request.create_graph and not request.accumulate_grad:
            return refusals.DIFFERENTIATED
        if self.run.interceptor.backward_runs_once and self.run.node_index.calls[node].under_checkpoint:
            return refusals.SELECTIVE_CHECKPOINT

        overflowed = partial(slope_overflowed, node, slope.index, slope.mask, cotangents)
        if backward.can_run(node) and _torch.in_a_pass_of_its_own(overflowed):
            return refusals.OVERFLOWED

        edge = cast(Edge, node.next_functions[slope.index])
        if refusal := Effect(backward.graph, request, backward.can_run).refusal(edge, slope.mask, dtype):
            return refusal
        return Beside(slope, self.run.node_index, self._recording, request).refusal()
