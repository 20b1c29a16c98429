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

_CAUSES = 16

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
class Cause:
    """A node that made elements dead."""

    node: Node
    dead: Tensor
    unmoved: Unmoved | None = None


@dataclass
class Mend:
    mask: Tensor
    causes: list[Cause] = field(default_factory=list)
    """In the order of the backward pass."""
    filled_by: str | None = None
    """The rule that replaced a singular slope."""
    absorbed_by: str | None = None
    """The rule under which a NaN that another call had made ended here."""


@dataclass
class _Flow:
    live: Live
    causes: dict[Cause, None]


class MendingPass:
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
        """`fills` are by rule, in the order in which to ask them."""
        self._graph, self._node_index, self._inert, self._swapped = graph, node_index, inert, swapped
        self._fills, self._explain = fills, explain
        self._knows_factors = knows_factors
        self._noise = Noise()
        self._flows: dict[Edge, _Flow] = {root: _Flow(None, {}) for root in graph.roots}
        self._running: dict[Node, tuple[NodeTracker, dict[Cause, None]]] = {}
        self._with_live_faults: set[Call] = set()
        self.mends: dict[Node, Mend] = {}
        self.singular: set[Node] = set()
        """Swapped nodes whose live values are finite and whose gradient is not."""
        self.took_a_float_mask = False
        self.lost_discards = LostDiscards(graph, node_index)
        self.error: Exception | None = None

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with removed_afterwards() as handles:
            for node in self._graph.between_roots_and(self._swapped):
                handles.append(node.register_prehook(partial(self._guarded, self._enter, node)))
                handles.append(node.register_hook(partial(self._guarded, self._leave, node)))
            yield

    def _guarded(self, hook: Callable[..., Gradients], node: Node, *gradients: Gradients) -> Gradients | None:
        """After an error the pass goes on unmended, and the scan finds what is left."""
        if self.error is None or node in self._running:
            try:
                with _torch.without_function_modes():
                    return hook(node, *gradients)
            except Exception as error:
                self.error = error
        return None

    def _enter(self, node: Node, cotangents: Gradients) -> Gradients:
        causes: dict[Cause, None] = {}
        arrived = [self._arrive((node, index), cotangent, causes) for index, cotangent in enumerate(cotangents)]
        selection = selection_of(node, self._knows_factors)
        has_dead_elements = selection is not Selection.NONE or any(live is not None for _, live in arrived)
        if has_dead_elements and not is_a_shut_block(node):
            swapped = node in self._swapped
            tracker = NodeTracker(selection, self._noise, swapped, swapped and self._has_finite_values(node))
            for cotangent, live in arrived:
                if cotangent is not None and is_dense_float(cotangent):
                    tracker.track(cotangent, live)
            self._running[node] = tracker, causes
            _torch.push_dispatch_mode(tracker)  # the engine resets this itself if the node raises
        return tuple(cotangent for cotangent, _ in arrived)

    def _arrive(self, edge: Edge, cotangent: Tensor | None, causes: dict[Cause, None]) -> tuple[Tensor | None, Live]:
        node, flow = edge[0], self._flows.pop(edge, _Flow(None, {}))
        if cotangent is None or not is_dense_float(cotangent):
            return cotangent, None
        live = flow.live
        if live is not None and not is_flat(node):
            live = live | (cotangent != 0)  # a hook may have written to it
        if live is not None:
            causes.update(flow.causes)
        if unmoved := self._inert.get(edge):
            cause = Cause(node, unmoved.mask, unmoved)
            if node in self._swapped and (spoiled := unmoved.mask & ~cotangent.isfinite()).any():
                cotangent = cotangent.masked_fill(spoiled, 0)
                self.mends[node] = Mend(spoiled, [cause], absorbed_by=unmoved.rule)
            # A straight-through estimator can give an infinity a real cotangent, which stays.
            moving = ~unmoved.mask | (cotangent != 0)
            live = moving if live is None else live & moving
            causes[cause] = None
        if self._explain:
            self.lost_discards.note_cotangent(edge, live)
        bad = self._node_index.bad_outputs.get(edge)
        if bad is not None and node in self._node_index.calls and (live is None or (bad & live).any()):
            self._with_live_faults.add(self._node_index.calls[node])
        if live is None or all_set(live):
            return cotangent, None
        return cotangent.clone(), live

    def _has_finite_values(self, node: Node) -> bool:
        return self._node_index.calls[node] not in self._with_live_faults

    def _leave(self, node: Node, gradients: Gradients, cotangents: Gradients) -> Gradients:
        tracker, causes = self._running.pop(node, (None, {}))
        if tracker is not None:
            _torch.pop_dispatch_mode()
            self.took_a_float_mask |= tracker.took_a_float_mask
            if tracker.mended is not None:
                self.mends.setdefault(node, Mend(tracker.mended, list(causes)))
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
                self._send((child, slot), live, node if tracker and tracker.selected else None, causes)
            results.append(gradient)
        return tuple(results)

    def _filled(self, node: Node, index: int, gradient: Tensor, cotangents: Gradients) -> Tensor:
        if not (is_dense_float(gradient) and self._has_finite_values(node) and all_finite(cotangents)):
            return gradient
        self.singular.add(node)
        for rule, fill in self._fills.items():
            if (filled := fill(node, index, gradient, cotangents)) is not None:
                self.mends[node] = Mend(~gradient.isfinite(), filled_by=rule)
                return filled
        return gradient

    def _send(self, edge: Edge, live: Live, selector: Node | None, causes: dict[Cause, None]) -> None:
        causes = dict(causes) if self._explain and live is not None else {}
        if self._explain and live is not None and selector is not None:
            causes[Cause(selector, ~live)] = None
        if earlier := self._flows.get(edge):
            live, causes = union(earlier.live, live), earlier.causes | causes
        if len(causes) > 2 * _CAUSES:  # or a line that runs a thousand times would carry a thousand
            listed = list(causes)
            causes = dict.fromkeys([*listed[:_CAUSES], *(each for each in listed if each.unmoved), *listed[-_CAUSES:]])
        self._flows[edge] = _Flow(live, causes)
