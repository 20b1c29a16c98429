"""A backward pass that is about to run, and the nodes of it that need mending."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard._torch import BackwardCall
from gradguard.diagnosis.graph import Graph, has_side_effects
from gradguard.diagnosis.reentrant import is_a_shut_block
from gradguard.ops import all_finite
from gradguard.records.incident import Fidelity
from gradguard.repair.context import Pass
from gradguard.repair.mending.mending_pass import Fill, MendingPass
from gradguard.repair.plan import MEND, Use


class Backward:
    """What a rule is shown before a backward pass. The graph is walked only if someone asks for it."""

    def __init__(self, request: BackwardCall, run: Pass) -> None:
        self.request = request
        self._run = run

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.request, self._run.parameters)

    @cached_property
    def swapped(self) -> set[Node]:
        """The nodes to mend in this pass."""
        report = self._run.report
        if report.errors or report.is_steered or self._is_left_as_written():
            return set()
        nodes = set(filter(self._may_be_singular, self.nodes_at(MEND)))
        if not nodes:
            return set()
        # A non-finite loss is never mended: `clamp` gives a NaN no gradient, and yet passes it on.
        if not all_finite([root for root in self.request.roots if isinstance(root, Tensor)]):
            return set()
        return self._run.exposed({node: self._run.node_index.calls[node] for node in nodes})

    def _is_left_as_written(self) -> bool:
        """Whether this is a first pass's `autograd.grad` for anything but weights, and makes no graph.

        Such a gradient may feed a `sign`, which would leave the step finite without any mend.
        """
        request = self.request
        if self._run.is_replay or request.accumulate_grad or request.create_graph:
            return False
        return not all(isinstance(target, nn.Parameter) for target in request.inputs)

    def mending(self, fills: Mapping[str, Fill], explain: bool) -> MendingPass:
        run = self._run
        return MendingPass(self.graph, run.node_index, run.inert, self.swapped, fills, explain, run.hears_all)

    def nodes_at(self, use: Use, fidelity: Fidelity | None = None) -> set[Node]:
        """The nodes made at the plan's sites for this use, where the policy accepts this fidelity, or with None any."""
        sites = self._run.plan[use]
        nodes = set()
        for node, call in self._run.node_index.calls.items():
            if call.site not in sites:
                continue
            is_accepted = fidelity in call.accepted if fidelity else call.accepted
            if is_accepted and not is_a_shut_block(node):
                nodes.add(node)
        return nodes

    def can_run(self, node: Node) -> bool:
        """Whether the node can be run by itself and on this rank alone, without leaving a mark."""
        interceptor = self._run.interceptor
        call = self._run.node_index.calls.get(node)
        recomputes = call.under_checkpoint if call else interceptor.saw_checkpoint
        cannot_recompute = self._run.context.is_sharded or interceptor.backward_runs_once
        return not has_side_effects(node) and not (recomputes and cannot_recompute)

    def _may_be_singular(self, node: Node) -> bool:
        """Whether the node may need mending. It is tried alone, unless that could leave a mark or recompute a block."""
        if self._run.context.is_sharded or has_side_effects(node) or self._run.node_index.calls[node].under_checkpoint:
            return True
        try:
            with torch.no_grad():
                cotangents = _torch.unit_cotangents(node)
                has_inert = any((node, index) in self._run.inert for index in range(len(cotangents)))
                return has_inert or not all_finite(_torch.run_node(node, cotangents))
        except Exception:  # the node may belong to a graph that is already freed
            return True
