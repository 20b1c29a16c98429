"""The rule Immaterial: a slope is infinite or undefined, but no value in its place would change the result.

The proof is made when the backward pass meets such a slope, and has two parts. At the point, no value in the slope's
place may reach anything that reads a gradient. Beside the point, the slope must come to nothing but a kink.
"""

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
from gradguard.rules.immaterial.beside import Beside, Singularity
from gradguard.rules.immaterial.effect import Effect
from gradguard.rules.immaterial.precision import OutOfReach, slope_overflowed
from gradguard.state.module_tree import preserved
from gradguard.state.replaying import replaying

_PROVE = Use("immaterial", hears_all=True)
_DISABLED = Reason("needs_convention", "the slope is infinite or undefined, and the policy accepts exact repairs only")


class Immaterial(Rule):
    name, fidelity, uses = "immaterial", "convention", (_PROVE,)

    def propose(self, search: SearchState) -> Plan:
        return Plan.of(_PROVE, search.singular)

    def apply(self, run: Pass) -> Hooks | None:
        return _Proving(run) if run.plan[_PROVE] else None

    def explain(self) -> str:
        return "the slope there is infinite or undefined, but no value in its place changes the gradient"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        op = next(each.op or "" for each in culprits if each.rule == self.name)
        by_hand = f"keep `{op}` off its singular point: `where(ok, f(where(ok, x, safe)), limit)`"
        return (
            f"use `torch.linalg.vector_norm` or `std`, or {by_hand}" if op.rstrip("_") in ("sqrt", "pow") else by_hand
        )

    def hint_if_disabled(self, search: SearchState) -> Reason | None:
        return _DISABLED if search.singular else None


class _Proving(Hooks):
    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._recording = run.lasting(Recording)
        self._recording.note_weights(run.context.model.parameters())
        self._entry: Entry | None = None
        """Of the call that is running."""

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
        allowed = backward.swapped and backward.nodes_at(_PROVE, Immaterial.fidelity) & backward.swapped
        return partial(self._zero, backward, allowed) if allowed else None

    def _zero(
        self, backward: Backward, allowed: set[Node], node: Node, index: int, gradient: Tensor, cotangents: Gradients
    ) -> Tensor | None:
        if node not in allowed:
            return None
        singularity = Singularity(node, index, ~gradient.isfinite())
        with ExitStack() as stack:
            if self.run.interceptor.saw_checkpoint:  # a node that is probed runs its block again
                stack.enter_context(replaying())
                stack.enter_context(preserved(self.run.context.model))
            try:
                objection = self._objection(backward, singularity, gradient.dtype, cotangents)
            except OutOfReach:
                objection = "the slope cannot be tested on one rank alone"
        if objection:
            self.run.report.refusals.append(Reason("slope_matters", objection))
            return None
        return gradient.masked_fill(singularity.mask, 0)

    def _objection(
        self, backward: Backward, singularity: Singularity, dtype: torch.dtype, cotangents: Gradients
    ) -> str | None:
        request = backward.request
        node = singularity.node
        if request.create_graph and not request.accumulate_grad:
            return "the singular gradient is itself differentiated, so its slope may matter"
        if self.run.interceptor.backward_runs_once and self.run.node_index.calls[node].under_checkpoint:
            return "selective checkpointing allows no second backward pass to test the slope"
        overflowed = partial(slope_overflowed, node, singularity.index, singularity.mask, cotangents)
        if backward.can_run(node) and _torch.in_a_pass_of_its_own(overflowed):
            return "the slope is finite in float64, so it overflowed, and the true gradient is not zero"
        edge = cast(Edge, node.next_functions[singularity.index])
        if objection := Effect(backward.graph, request, backward.can_run).objection(edge, singularity.mask, dtype):
            return objection
        return Beside(singularity, self.run.node_index, self._recording, request).objection()
