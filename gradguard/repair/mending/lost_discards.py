"""Where a discard could not be followed further back, so that a skip does not claim there was none."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.graph import Node

from gradguard._torch import Edge
from gradguard.diagnosis.graph import Graph, NodeIndex
from gradguard.diagnosis.invocation import is_pointwise
from gradguard.ops import all_finite
from gradguard.records.reasons import Reason
from gradguard.repair.mending.kernels import Live
from gradguard.repair.mending.node_tracker import NodeTracker


class LostDiscards:
    """Watches one mending pass for nodes that dead elements go into, and cannot be told apart behind."""

    def __init__(self, graph: Graph, node_index: NodeIndex) -> None:
        self._graph = graph
        self._node_index = node_index
        self._bad_results_are_dead: dict[Node, bool] = {}
        self._lost: list[Node] = []

    def note_cotangent(self, edge: Edge, live: Live) -> None:
        """Before a node runs: note whether all non-finite elements of its results are dead."""
        if edge in self._node_index.bad_outputs:
            others = self._bad_results_are_dead.get(edge[0], True)
            self._bad_results_are_dead[edge[0]] = others and not self._has_live_bad_values(edge, live)

    def note_gradient(self, node: Node, tracker: NodeTracker, gradient: Tensor, to: Edge, live: Live) -> None:
        """After it has run: note whether it lost a discard. Takes the gradient as the node's formula left it."""
        site = self._node_index.site_of(node)
        # An elementwise op mixes nothing, so what its mend leaves is a fault of a live element.
        is_bad_though_swapped = tracker.is_swapped and not all_finite(gradient)
        is_unmended = is_bad_though_swapped and not (site and is_pointwise(site.op))
        stays_bad = is_unmended or self._has_live_bad_values(to, live)
        if tracker.gave_up_on(gradient) or (stays_bad and self._bad_results_are_dead.get(node)):
            self._lost.append(node)

    def reason(self, births: Iterable[Node]) -> Reason | None:
        """What to say if a discard was lost on the way to one of these nodes, which made bad gradients."""
        on_the_way = self._graph.between_roots_and(births)
        node = next((lost for lost in self._lost if lost in on_the_way), None)
        if node is None:
            return None
        site = self._node_index.site_of(node)
        through = f"`{site.op}` at {site.file}:{site.line}" if site else node.name()
        text = f"a selection discards elements, but the guard cannot follow them back through {through}"
        return Reason("lost_discard", text)

    def _has_live_bad_values(self, edge: Edge, live: Live) -> bool:
        bad = self._node_index.bad_outputs.get(edge)
        return bad is not None and (live is None or bool((bad & live).any()))
