"""Run a backward pass under a plan: as it is when no swapped node is singular, and otherwise with proofs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard import torch_private
from gradguard.diagnosis.graph import Graph, Tape
from gradguard.diagnosis.survey import Gradients
from gradguard.ops import all_finite
from gradguard.repair import immaterial
from gradguard.repair.findings import Findings
from gradguard.repair.mending import Fill, MendingPass
from gradguard.repair.planted import Planted
from gradguard.repair.swaps import Plan
from gradguard.state.replaying import replaying
from gradguard.state.snapshots import preserved
from gradguard.torch_private import BackwardCall, Edge


@dataclass
class Mender:
    plan: Plan
    tape: Tape
    planted: Mapping[Edge, Planted]
    model: nn.Module
    findings: Findings

    def is_needed(self, request: BackwardCall) -> bool:
        """A non-finite loss is never mended: `clamp` gives a NaN no gradient, and yet passes it on."""
        roots = [root for root in request.roots if isinstance(root, Tensor)]
        return any(map(self._may_be_singular, self._nodes_at(self.plan.mend))) and all_finite(roots)

    def prepare(self, request: BackwardCall, graph: Graph, runs_once: bool, explain: bool) -> MendingPass:
        swapped = self._nodes_at(self.plan.mend)
        fill = None
        if allowed := self._nodes_at(self.plan.immaterial) & graph.nodes.keys():
            try:
                fill = self._prove_immaterial(request, graph, swapped, allowed, runs_once)
            except immaterial.NotImmaterial as refusal:
                self.findings.refusals.append(str(refusal))
        return MendingPass(graph, self.tape, self.planted, swapped, fill, explain)

    def _nodes_at(self, sites: frozenset) -> set[Node]:
        return {node for node, call in self.tape.calls.items() if call.site in sites}

    @torch.no_grad()
    def _may_be_singular(self, node: Node) -> bool:
        """Tries the node alone, unless running it twice could have side effects or recompute a block."""
        if torch_private.is_python_node(node) or self.tape.calls[node].under_checkpoint:
            return True
        try:
            cotangents = torch_private.unit_cotangents(node)
            has_planted = any((node, index) in self.planted for index in range(len(cotangents)))
            return has_planted or not all_finite(torch_private.run_node(node, cotangents))
        except Exception:  # the node may belong to a graph that is already freed
            return True

    def _prove_immaterial(
        self, request: BackwardCall, graph: Graph, swapped: set[Node], allowed: set[Node], runs_once: bool
    ) -> Fill | None:
        if runs_once:
            raise immaterial.NotImmaterial("selective checkpointing allows no second backward pass to test the slope")
        if request.create_graph and not request.accumulate_grad:
            raise immaterial.NotImmaterial("the singular gradient is itself differentiated, so its slope may matter")

        def probe(fill: Fill) -> Gradients:
            mending = MendingPass(graph, self.tape, self.planted, swapped, fill)
            with mending.hooked():
                gradients = request.as_probe(graph.targets).run()
            if mending.error is not None:
                raise mending.error
            return gradients

        if not graph.targets:
            return None
        seeds = [float(seed.abs().max()) for seed in request.seeds if seed is not None and seed.numel()]
        with replaying(), preserved(self.model):  # a checkpointed block runs forward again
            return immaterial.prove(probe, allowed, max(seeds, default=1.0))
