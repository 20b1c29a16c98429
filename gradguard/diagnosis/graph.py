"""The autograd graph of one backward pass, and which call made each of its nodes."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard._torch import BackwardCall, Edge
from gradguard.diagnosis.quick_sites import Callers
from gradguard.diagnosis.recording import Entry
from gradguard.diagnosis.reentrant import is_a_shut_block
from gradguard.records.incident import Fidelity, Site
from gradguard.tensors import non_finite

_COLLECTIVE = re.compile("c10d|CppNode|AllReduce|AllGather|AllToAll|ReduceScatter|WaitTensor", re.IGNORECASE)
_HAS_A_WORKSPACE = re.compile("Rnn|Lstm|Gru")
_TENSOR_FLOAT_EPSILON = 2.0**-10


@dataclass(eq=False)
class Call:
    """One call of an op in a pass. It is compared by identity, since a site may be called many times."""

    site: Site
    accepted: frozenset[Fidelity] = frozenset()
    """What the policy accepts of a repair at this call."""
    under_checkpoint: bool = field(default_factory=_torch.saved_tensors_are_hooked)
    is_mask_product: bool = False
    """Whether it multiplied a NaN by the zero of a 0/1 mask."""
    entry: Entry | None = None
    """How to evaluate it again, if a rule may need that."""
    callers: Callers | None = None
    """Known in a loop with no replays."""


class NodeIndex:
    """What the forward pass left to know about nodes."""

    def __init__(self) -> None:
        self.calls: dict[Node, Call] = {}
        """The call that made each node."""
        self.bad_outputs: dict[Edge, Tensor] = {}
        """The mask of the non-finite elements of each result that had any."""

    def add(self, call: Call, outputs: list[Tensor], is_new: Callable[[Node], bool]) -> None:
        """Credit a call with the new nodes behind its outputs. One op may make several."""
        pending = [output.grad_fn for output in outputs]
        while pending:
            node = pending.pop()
            if node is not None and node not in self.calls and leaf_of(node) is None and is_new(node):
                self.calls[node] = call
                pending.extend(child for child, _ in node.next_functions)
        for output in outputs:
            if output.grad_fn is not None and (mask := non_finite(output)) is not None:
                self.bad_outputs[output.grad_fn, output.output_nr] = mask

    def site_of(self, node: Node) -> Site | None:
        return self.calls[node].site if node in self.calls else None


def made_since(number: int) -> Callable[[Node], bool]:
    """A test for the nodes from this number on. Autograd gives a leaf's node the largest number, which is left out."""
    return lambda node: number <= _torch.node_number(node) < sys.maxsize


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose gradient this node accumulates, if it is a leaf's."""
    return None if _torch.is_python_node(node) else getattr(node, "variable", None)


def leaves_behind(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors that a backward pass from these would give a gradient."""
    return leaves_below(value.grad_fn for value in values if isinstance(value, Tensor))


def leaves_below(nodes: Iterable[Node | None]) -> Iterator[Tensor]:
    """The leaves that can be reached from these nodes."""
    seen = dict.fromkeys(nodes)
    pending = [*filter(None, seen)]
    while pending:
        node = pending.pop()
        if (leaf := leaf_of(node)) is not None:
            yield leaf
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen[child] = None
                pending.append(child)


def has_side_effects(node: Node) -> bool:
    """Whether running a node once more could leave a mark: in the user's state, another rank or its own workspace."""
    return _torch.is_python_node(node) or _writes_or_communicates(node.name())


@cache
def _writes_or_communicates(name: str) -> bool:
    return bool(_COLLECTIVE.search(name) or _HAS_A_WORKSPACE.search(name))


class Graph:
    """The nodes that one backward pass can reach, with the links from each to its consumers."""

    def __init__(self, request: BackwardCall, parameters: list[Tensor]) -> None:
        self.roots = [_torch.edge_of(root) for root in request.roots]
        self.consumers: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        """For each node, the nodes that send it a gradient, and which of their gradients that is."""
        self.nodes = dict.fromkeys(node for node, _ in self.roots)
        pending = list(self.nodes)
        while pending:
            node = pending.pop()
            for index, (child, _) in enumerate(node.next_functions):
                if child is not None:
                    self.consumers[child].append((node, index))
                    if child not in self.nodes:
                        self.nodes[child] = None
                        pending.append(child)
        self.targets = request.inputs or self._leaves_among(parameters)
        """What the pass differentiates with respect to."""

    def _leaves_among(self, parameters: list[Tensor]) -> tuple[Tensor, ...]:
        """Those of the parameters that are in the graph."""
        present = {id(leaf): leaf for node in self.nodes if (leaf := leaf_of(node)) is not None}
        if _torch.any_sharded(parameters):
            # FSDP computes with gathered copies, which the optimizer never sees.
            return tuple(leaf for leaf in present.values() if isinstance(leaf, nn.Parameter))
        return tuple(parameter for parameter in parameters if id(parameter) in present)

    @cached_property
    def shut_blocks(self) -> list[Node]:
        """The nodes of reentrant checkpoints, whose blocks are not in the graph."""
        return [*filter(is_a_shut_block, self.nodes)]

    @property
    def trains(self) -> bool:
        """Whether it may give a target a gradient."""
        return bool(self.targets or self.shut_blocks)

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """The float and complex types that its gradients have."""
        found = {dtype for node in self.nodes for dtype in _torch.cotangent_dtypes(node)}
        return {dtype for dtype in found if dtype.is_floating_point or dtype.is_complex}

    @cached_property
    def epsilon(self) -> float:
        """The coarsest rounding in it."""
        uses_tf32 = torch.float32 in self.dtypes and any(map(_torch.uses_tf32, self.nodes))
        least = _TENSOR_FLOAT_EPSILON if uses_tf32 else 0.0
        return max([least, *(torch.finfo(dtype).eps for dtype in self.dtypes)])

    def between_roots_and(self, ends: Iterable[Node]) -> set[Node]:
        """The nodes on any path from a root to one of `ends`, with both of its ends."""
        found = {node for node in ends if node in self.nodes}
        pending = list(found)
        while pending:
            for consumer, _ in self.consumers[pending.pop()]:
                if consumer not in found:
                    found.add(consumer)
                    pending.append(consumer)
        return found


@contextmanager
def removed_afterwards() -> Iterator[list[Any]]:
    """A list to collect hook handles in. The hooks are removed when the block ends."""
    handles: list[Any] = []
    try:
        yield handles
    finally:
        for handle in handles:
            handle.remove()
