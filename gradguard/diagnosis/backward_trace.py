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
        """Prepare to watch `graph`. A bad gradient from a node that `is_fatal` counts even if no parameter gets it."""
        self._graph = graph
        self._is_fatal = is_fatal
        self._bad: set[tuple[Node, int]] = set()
        """Each non-finite gradient: the node that sent it, and which of that node's gradients it is."""
        self.born: dict[Node, Tensor | None] = {}
        """Nodes that made a non-finite gradient from finite ones, each with its mask."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Scan each node's gradients within the block. An error of the scan is raised only after the user's pass."""
        errors: list[Exception] = []

        def watch(node: Node, gradients: Gradients, cotangents: Gradients) -> None:
            try:
                self._scan(node, gradients, cotangents)
            except Exception as error:
                errors.append(error)

        with removed_afterwards() as handles:
            inner_nodes = (node for node in self._graph.nodes if leaf_of(node) is None)
            handles += [node.register_hook(partial(watch, node)) for node in inner_nodes]
            yield
        if errors:
            raise errors.pop()

    def _scan(self, node: Node, gradients: Gradients, cotangents: Gradients) -> None:
        """Note which of a node's gradients are bad, and whether it made them from finite `cotangents`."""
        bad = {index: grad for index, grad in enumerate(gradients) if grad is not None and not all_finite(grad)}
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
        carriers = self.carriers()
        targets = {_torch.edge_of(target)[0] for target in self._graph.targets}
        route = [birth]
        while (node := route[-1]) not in targets:
            spoiled = [child for index, (child, _) in enumerate(node.next_functions) if (node, index) in self._bad]
            onward = [child for child in spoiled if child in targets]
            if not onward:
                onward = [child for child in spoiled if child in carriers]
            if not onward:
                break
            route.append(onward[0])
        return route

    def _senders(self, node: Node) -> list[tuple[Node, int]]:
        """The nodes that have sent this one a non-finite gradient, each with that gradient's index."""
        return [edge for edge in self._graph.consumers[node] if edge in self._bad]
