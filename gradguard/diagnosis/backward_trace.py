"""Which non-finite gradients reach a parameter, and where they are born."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard.diagnosis.graph import Graph, leaf_of, removed_afterwards
from gradguard.ops import all_finite
from gradguard.tensors import is_dense, non_finite

Gradients = tuple[Tensor | None, ...]


class BackwardTrace:
    """Watches one backward pass. The first NaN is not the one to blame: harmless ones often come earlier."""

    def __init__(self, graph: Graph, is_fatal: Callable[[Node], bool]) -> None:
        """A bad gradient from a node that `is_fatal` counts even if it reaches no parameter."""
        self._graph, self._is_fatal = graph, is_fatal
        self._bad: set[tuple[Node, int]] = set()
        self.born: dict[Node, Tensor | None] = {}
        """Nodes that made a non-finite gradient from finite ones, each with its mask."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """An error of its own is raised only once the user's pass is over."""
        errors: list[Exception] = []

        def watch(node: Node, gradients: Gradients, cotangents: Gradients) -> None:
            try:
                self._scan(node, gradients, cotangents)
            except Exception as error:
                errors.append(error)

        with removed_afterwards() as handles:
            handles += [n.register_hook(partial(watch, n)) for n in self._graph.nodes if leaf_of(n) is None]
            yield
        if errors:
            raise errors.pop()

    def _scan(self, node: Node, gradients: Gradients, cotangents: Gradients) -> None:
        bad = {index: g for index, g in enumerate(gradients) if g is not None and not all_finite(g)}
        self._bad.update((node, index) for index in bad)
        if bad and all_finite(cotangents):
            largest = max(bad.values(), key=Tensor.numel)  # the least summed over broadcast dimensions
            self.born[node] = non_finite(largest) if is_dense(largest) else None

    def carriers(self) -> set[Node]:
        """The nodes on an unbroken path of non-finite gradients that ends at a target."""
        pending = [node for node in self.born if self._is_fatal(node)]
        for edge in map(_torch.edge_of, self._graph.targets):
            pending += [node for node, index in self._senders(edge[0]) if node.next_functions[index] == edge]
        pending += [node for block in self._graph.shut_blocks for node, _ in self._senders(block)]
        found = set(pending)
        while pending:
            new = {node for node, _ in self._senders(pending.pop())} - found
            found |= new
            pending += new
        return found

    def births(self) -> dict[Node, Tensor | None]:
        """The carriers at which such a path starts."""
        return {node: self.born.get(node) for node in self.carriers() if not self._senders(node)}

    def route_from(self, birth: Node) -> list[Node]:
        """One path of non-finite gradients from a birth, ending with the leaf that it reaches."""
        carriers, route = self.carriers(), [birth]
        targets = {_torch.edge_of(target)[0] for target in self._graph.targets}
        while route[-1] not in targets:
            spoiled = [child for i, (child, _) in enumerate(route[-1].next_functions) if (route[-1], i) in self._bad]
            onward = [child for child in spoiled if child in targets] or [each for each in spoiled if each in carriers]
            if not onward:
                break
            route.append(onward[0])
        return route

    def _senders(self, node: Node) -> list[tuple[Node, int]]:
        return [edge for edge in self._graph.consumers[node] if edge in self._bad]
