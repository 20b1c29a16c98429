"""One backward pass that proves which elements are dead as it goes, and mends the swapped nodes.

An element is dead when its cotangent is zero by selection, or when a rule has shown that no parameter moves it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard._torch import Edge
from gradguard.diagnosis.backward_trace import Gradients
from gradguard.diagnosis.graph import Call, Graph, NodeIndex, removed_afterwards
from gradguard.diagnosis.reentrant import is_a_shut_block
from gradguard.ops import all_finite
from gradguard.repair.mending.footprints import is_flat
from gradguard.repair.mending.kernels import Live, union
from gradguard.repair.mending.lost_discards import LostDiscards
from gradguard.repair.mending.node_tracker import NodeTracker
from gradguard.repair.mending.selection import Selection, selection_of
from gradguard.repair.plan import Plan
from gradguard.tensors import Noise, all_set, is_dense_float

_KEPT_AT_EACH_END = 16
"""Of a long list of discards, so many of the first and of the last are kept."""

Fill = Callable[[Node, int, Tensor, Gradients], Tensor | None]
"""Gets a node, one of its gradients with that one's index, and its cotangents. May return a replacement."""


@dataclass(frozen=True)
class Unmoved:
    """Elements of a value that no parameter moves."""

    mask: Tensor
    rule: str
    needs: Plan
    """What a later pass must do to show the same."""


Inert = dict[Edge, Unmoved]


@dataclass(frozen=True, eq=False)
class Discard:
    """A node that made elements dead, by a selection or because they are `unmoved`."""

    node: Node
    dead: Tensor
    unmoved: Unmoved | None = None


@dataclass
class Mend:
    """The elements that were changed at one node, and why that was right."""

    mask: Tensor
    discards: list[Discard] = field(default_factory=list)
    """In the order of the backward pass."""
    filled_by: str | None = None
    """The rule that replaced a singular slope."""
    absorbed_by: str | None = None
    """The rule under which a NaN that another call had made ended here."""


@dataclass
class _Flow:
    """What is known of a cotangent that is on its way to a node."""

    live: Live
    discards: dict[Discard, None]
    """An ordered set. It is filled only if the pass is to explain its mends."""


class MendingPass:
    """Hooks each node between the roots and the swapped ones, and hands the live elements from one to the next."""

    def __init__(
        self,
        graph: Graph,
        node_index: NodeIndex,
        inert: Inert,
        swapped: set[Node],
        fills: Mapping[str, Fill],
        explain: bool,
        knows_factors: bool,
    ) -> None:
        """Hook nothing yet.

        Args:
            fills: By rule, in the order in which to ask them.
            explain: Whether to keep track of what made each element dead, and of where that was lost.
            knows_factors: Whether every call of the forward pass was heard, so that a float factor may count as a mask.
        """
        self._graph = graph
        self._node_index = node_index
        self._inert = inert
        self._swapped = swapped
        self._fills = fills
        self._explain = explain
        self._knows_factors = knows_factors
        self._noise = Noise()
        self._flows: dict[Edge, _Flow] = {root: _Flow(None, {}) for root in graph.roots}
        self._running: dict[Node, tuple[NodeTracker, dict[Discard, None]]] = {}
        self._with_live_faults: set[Call] = set()
        """The calls with a result that is not finite at a live element."""
        self.mends: dict[Node, Mend] = {}
        self.singular: set[Node] = set()
        """Swapped nodes whose live values are finite and whose gradient is not."""
        self.took_a_float_mask = False
        self.lost_discards = LostDiscards(graph, node_index)
        self.error: Exception | None = None

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """A context to run the backward pass in."""
        with removed_afterwards() as handles:
            for node in self._graph.between_roots_and(self._swapped):
                handles.append(node.register_prehook(partial(self._guarded, self._enter, node)))
                handles.append(node.register_hook(partial(self._guarded, self._leave, node)))
            yield

    def _guarded(self, hook: Callable[..., Gradients], node: Node, *gradients: Gradients) -> Gradients | None:
        """Run a hook, and keep its error. The pass then goes on unmended, and the scan finds what is left."""
        if self.error is None or node in self._running:  # a running node's tracker must still be taken off
            try:
                with _torch.without_function_modes():
                    return hook(node, *gradients)
            except Exception as error:
                self.error = error
        return None

    def _enter(self, node: Node, cotangents: Gradients) -> Gradients:
        """Before a node runs: have a tracker follow its formula, if it gets dead elements or may make some."""
        discards: dict[Discard, None] = {}
        arrived = [self._arrive((node, index), cotangent, discards) for index, cotangent in enumerate(cotangents)]
        selection = selection_of(node, self._knows_factors)
        has_dead_elements = selection is not Selection.NONE or any(live is not None for _, live in arrived)
        if has_dead_elements and not is_a_shut_block(node):
            swapped = node in self._swapped
            tracker = NodeTracker(selection, self._noise, swapped, swapped and self._has_finite_values(node))
            for cotangent, live in arrived:
                if cotangent is not None and is_dense_float(cotangent):
                    tracker.track(cotangent, live)
            self._running[node] = tracker, discards
            _torch.push_dispatch_mode(tracker)  # the engine resets this itself if the node raises
        return tuple(cotangent for cotangent, _ in arrived)

    def _arrive(
        self, edge: Edge, cotangent: Tensor | None, discards: dict[Discard, None]
    ) -> tuple[Tensor | None, Live]:
        """Work out the live elements of one cotangent, and add to `discards` what made the others dead.

        Returns the cotangent that the node is to get, and its live elements.
        """
        node = edge[0]
        flow = self._flows.pop(edge, _Flow(None, {}))
        if cotangent is None or not is_dense_float(cotangent):
            return cotangent, None
        live = flow.live
        if live is not None and not is_flat(node):
            live = live | (cotangent != 0)  # a hook may have written to it
        if live is not None:
            discards.update(flow.discards)

        if unmoved := self._inert.get(edge):
            discard = Discard(node, unmoved.mask, unmoved)
            if node in self._swapped and (spoiled := unmoved.mask & ~cotangent.isfinite()).any():
                cotangent = cotangent.masked_fill(spoiled, 0)
                self.mends[node] = Mend(spoiled, [discard], absorbed_by=unmoved.rule)
            # A straight-through estimator can give an infinity a real cotangent, which stays.
            moving = ~unmoved.mask | (cotangent != 0)
            live = moving if live is None else live & moving
            discards[discard] = None

        if self._explain:
            self.lost_discards.note_cotangent(edge, live)
        bad = self._node_index.bad_outputs.get(edge)
        if bad is not None and node in self._node_index.calls:
            is_a_live_fault = live is None or (bad & live).any()
            if is_a_live_fault:
                self._with_live_faults.add(self._node_index.calls[node])
        if live is None or all_set(live):
            return cotangent, None
        return cotangent.clone(), live  # the tracker knows a cotangent by its storage, which others may share

    def _has_finite_values(self, node: Node) -> bool:
        """Whether the results of the node's call are finite wherever they are live."""
        return self._node_index.calls[node] not in self._with_live_faults

    def _leave(self, node: Node, gradients: Gradients, cotangents: Gradients) -> Gradients:
        """After a node has run: fill its singular slopes, and send each gradient's live elements on."""
        tracker, discards = self._running.pop(node, (None, {}))
        if tracker is not None:
            _torch.pop_dispatch_mode()
            self.took_a_float_mask |= tracker.took_a_float_mask
            if tracker.mended is not None:
                self.mends.setdefault(node, Mend(tracker.mended, list(discards)))

        results = []
        for index, (gradient, (child, slot)) in enumerate(zip(gradients, node.next_functions, strict=True)):
            if gradient is not None and child is not None:
                live = tracker.live_in(gradient) if tracker else None
                if tracker and self._explain:
                    self.lost_discards.note_gradient(node, tracker, gradient, (child, slot), live)
                if node in self._swapped and not all_finite(gradient):
                    gradient = self._filled(node, index, gradient, cotangents)
                if live is not None and torch.is_grad_enabled():
                    # Under create_graph, the next pass must see that these zeros are a selection too.
                    gradient = gradient.masked_fill(~live & (gradient == 0), 0)
                selector = node if tracker and tracker.selected else None
                self._send((child, slot), live, selector, discards)
            results.append(gradient)
        return tuple(results)

    def _filled(self, node: Node, index: int, gradient: Tensor, cotangents: Gradients) -> Tensor:
        """The gradient as the first willing rule fills it, if only its slope is to blame. Otherwise as it is."""
        if not (is_dense_float(gradient) and self._has_finite_values(node) and all_finite(cotangents)):
            return gradient
        self.singular.add(node)
        for rule, fill in self._fills.items():
            if (filled := fill(node, index, gradient, cotangents)) is not None:
                self.mends[node] = Mend(~gradient.isfinite(), filled_by=rule)
                return filled
        return gradient

    def _send(self, edge: Edge, live: Live, selector: Node | None, discards: dict[Discard, None]) -> None:
        """Leave a gradient's live elements for the next node. Of several senders, any one makes an element live."""
        if self._explain and live is not None:
            discards = dict(discards)
            if selector is not None:
                discards[Discard(selector, ~live)] = None
        else:
            discards = {}

        if earlier := self._flows.get(edge):
            live = union(earlier.live, live)
            discards = earlier.discards | discards
        if len(discards) > 2 * _KEPT_AT_EACH_END:  # or a line that runs a thousand times would carry a thousand
            listed = list(discards)
            unmoved = [discard for discard in listed if discard.unmoved]
            discards = dict.fromkeys([*listed[:_KEPT_AT_EACH_END], *unmoved, *listed[-_KEPT_AT_EACH_END:]])
        self._flows[edge] = _Flow(live, discards)
