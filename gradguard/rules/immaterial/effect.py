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
from gradguard.repair.double import widened
from gradguard.rules.immaterial.precision import InDouble
from gradguard.rules.immaterial.rounding import FiniteTerms, Jitter, is_only_rounding
from gradguard.tensors import Noise

_DRAWS = 4

_MATTERS = "the slope is infinite or undefined, and the gradient depends on the value put in its place"
_IS_READ = f"{_MATTERS}, at a tensor whose gradient a hook or `retain_grad` reads"
_OUT_OF_REACH = "the slope is infinite or undefined, and its effect cannot be followed through `{}`"

Versions = list[Tensor]
"""One cotangent: as computed, and then under each draw of `Jitter`."""


class Effect:
    def __init__(self, graph: Graph, request: BackwardCall, can_run: Callable[[Node], bool]) -> None:
        self._graph = graph
        self._can_run = can_run
        self._asked_for = set(map(_torch.edge_of, request.inputs))
        self._pending: dict[Node, dict[int, Versions]] = defaultdict(dict)

    def objection(self, edge: Edge, mask: Tensor, dtype: torch.dtype) -> str | None:
        """Who would see values that are sent along this edge; None if nobody."""
        seed = widened(Noise().signed_like(mask.to(dtype)) * mask)
        # Most values end at a factor of exactly zero in the next few nodes, which needs no measure of the rounding.
        if self._follow(edge, [seed], most_nodes=4) is None:
            return None
        return self._follow(edge, [seed] * (1 + _DRAWS), most_nodes=len(self._graph.nodes))

    def _follow(self, start: Edge, seeds: Versions, most_nodes: int) -> str | None:
        self._pending.clear()
        self._pending[start[0]][start[1]] = seeds
        for _ in range(most_nodes):
            if not self._pending:
                break
            node = max(self._pending, key=self._turn)
            arrived = {slot: each for slot, each in self._pending.pop(node).items() if not is_only_rounding(*each)}
            if arrived and (objection := self._pass_through(node, arrived)):
                return objection
        return _MATTERS if self._pending else None

    def _turn(self, node: Node) -> float:
        """A node comes after all that send to it. They were made later, but a leaf has no number of its own."""
        if leaf_of(node) is None:
            return _torch.node_number(node)
        return min(_torch.node_number(sender) for sender, _ in self._graph.consumers[node]) - 0.5

    def _pass_through(self, node: Node, arrived: dict[int, Versions]) -> str | None:
        edges = [(node, slot) for slot in arrived]
        if not self._asked_for.isdisjoint(edges):
            return _MATTERS
        if leaf_of(node) is not None:  # any leaf, since its gradient may start another backward pass
            return None if self._asked_for else _MATTERS
        if any(map(is_read_at, edges)):
            return _IS_READ
        if not self._can_run(node):
            return _OUT_OF_REACH.format(node.name())
        draws = range(len(next(iter(arrived.values()))))
        results = [_torch.in_a_pass_of_its_own(partial(self._run, node, arrived, draw)) for draw in draws]
        for (child, slot), versions in zip(node.next_functions, zip(*results, strict=True), strict=True):
            if child is None or versions[0] is None:
                continue
            if not all_finite(versions[:1]):
                return _MATTERS
            fitted = [_torch.fitted_to((child, slot), each.to_dense()) for each in versions]
            if earlier := self._pending[child].get(slot):
                fitted = [first + second for first, second in zip(earlier, fitted, strict=True)]
            self._pending[child][slot] = fitted
        return None

    @torch.no_grad()
    def _run(self, node: Node, arrived: dict[int, Versions], draw: int) -> list[Tensor | None]:
        cotangents = [widened(each.zero_()) for each in _torch.unit_cotangents(node)]
        for slot, versions in arrived.items():
            cotangents[slot] = versions[draw].clone()
        with ExitStack() as stack:
            stack.enter_context(InDouble())  # where nothing fades to zero by underflow
            stack.enter_context(FiniteTerms())
            if draw:
                stack.enter_context(Jitter(self._graph.epsilon, _torch.node_number(node) * _DRAWS + draw))
            return _torch.run_node(node, cotangents)
