"""Whether a value in place of a singular slope would reach anything that reads a gradient.

Backward is linear. So random values are sent back from the singular elements alone, and must vanish on the way, up to
the rounding of terms that cancel. The nodes are called one by one and not by the engine, so no hook runs, no gradient
is written, and the walk ends where the values have vanished.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard._torch import BackwardCall, Edge
from gradguard.diagnosis.graph import Graph, leaf_of
from gradguard.diagnosis.recording import is_read_at
from gradguard.ops import all_finite
from gradguard.records.reasons import Reason
from gradguard.repair.double import widened
from gradguard.rules.immaterial import refusals
from gradguard.rules.immaterial.precision import InDouble
from gradguard.rules.immaterial.rounding import FiniteTerms, Jitter, is_only_rounding
from gradguard.tensors import Noise

_DRAWS = 4

Versions = list[Tensor]
"""One cotangent: as computed, and then under each draw of `Jitter`."""


class Effect:
    """The test at the point: a walk down the graph from one singular slope."""

    def __init__(self, graph: Graph, request: BackwardCall, can_run: Callable[[Node], bool]) -> None:
        self._graph = graph
        self._can_run = can_run
        self._asked_for = set(map(_torch.edge_of, request.inputs))
        """The edges whose gradients the caller wants. Empty if it wants every leaf's."""
        self._pending: dict[Node, dict[int, Versions]] = defaultdict(dict)
        """What has been sent to each node that is still to run, by slot."""

    def refusal(self, edge: Edge, mask: Tensor, dtype: torch.dtype) -> Reason | None:
        """Why a value in the masked elements of this edge might be seen. None if nothing would see it."""
        seed = widened(Noise().signed_like(mask.to(dtype)) * mask)
        # Most values end at a factor of exactly zero in the next few nodes, which needs no measure of the rounding.
        if self._follow(edge, [seed], most_nodes=4) is None:
            return None
        return self._follow(edge, [seed] * (1 + _DRAWS), most_nodes=len(self._graph.nodes))

    def _follow(self, start: Edge, seeds: Versions, most_nodes: int) -> Reason | None:
        """Send the seeds down the graph. None if they have vanished within so many nodes."""
        first_node, first_slot = start
        self._pending.clear()
        self._pending[first_node][first_slot] = seeds
        for _ in range(most_nodes):
            if not self._pending:
                break
            node = max(self._pending, key=self._turn)
            sent = self._pending.pop(node)
            arrived = {slot: versions for slot, versions in sent.items() if not is_only_rounding(*versions)}
            if arrived and (refusal := self._pass_through(node, arrived)):
                return refusal
        return refusals.MATTERS if self._pending else None

    def _turn(self, node: Node) -> float:
        """The order in which nodes run, the highest first.

        A node comes after all that send to it. They were made later, but a leaf has no number of its own.
        """
        if leaf_of(node) is None:
            return _torch.node_number(node)
        return min(_torch.node_number(sender) for sender, _ in self._graph.consumers[node]) - 0.5

    def _pass_through(self, node: Node, arrived: dict[int, Versions]) -> Reason | None:
        """Refuse if anything reads what has arrived at a node, and otherwise send it on."""
        edges = [(node, slot) for slot in arrived]
        if not self._asked_for.isdisjoint(edges):
            return refusals.MATTERS
        if leaf_of(node) is not None:  # any leaf, since its gradient may start another backward pass
            return None if self._asked_for else refusals.MATTERS
        if any(map(is_read_at, edges)):
            return refusals.IS_READ
        if not self._can_run(node):
            return refusals.NOT_FOLLOWED.format(node=node.name())
        return self._send_on(node, arrived)

    def _send_on(self, node: Node, arrived: dict[int, Versions]) -> Reason | None:
        """Run a node on each version of its cotangents, and add its gradients to what its children have been sent."""
        draws = range(len(next(iter(arrived.values()))))
        results = [_torch.in_a_pass_of_its_own(partial(self._run, node, arrived, draw)) for draw in draws]
        for (child, slot), versions in zip(node.next_functions, zip(*results, strict=True), strict=True):
            if child is None or versions[0] is None:
                continue
            if not all_finite(versions[:1]):
                return refusals.MATTERS
            fitted = [_torch.fitted_to((child, slot), version.to_dense()) for version in versions]
            if earlier := self._pending[child].get(slot):
                fitted = [first + second for first, second in zip(earlier, fitted, strict=True)]
            self._pending[child][slot] = fitted
        return None

    @torch.no_grad()
    def _run(self, node: Node, arrived: dict[int, Versions], draw: int) -> list[Tensor | None]:
        """A node's gradients for one version of what has arrived. Draw 0 has no jitter."""
        cotangents = [widened(cotangent.zero_()) for cotangent in _torch.unit_cotangents(node)]
        for slot, versions in arrived.items():
            cotangents[slot] = versions[draw].clone()
        with ExitStack() as stack:
            stack.enter_context(InDouble())  # where nothing fades to zero by underflow
            stack.enter_context(FiniteTerms())
            if draw:
                stack.enter_context(Jitter(self._graph.epsilon, _torch.node_number(node) * _DRAWS + draw))
            return _torch.run_node(node, cotangents)
