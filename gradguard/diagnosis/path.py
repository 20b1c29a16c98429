"""The way of a bad value from its birth to a parameter, short enough to draw."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from torch import nn
from torch.autograd.graph import Node

from gradguard.diagnosis.forward_trace import ForwardTrace, Origin
from gradguard.diagnosis.graph import Call, NodeIndex, leaf_of
from gradguard.records.incident import Hop

# How many hops are kept at the start and at the end of a long stretch.
_HEAD = 3
_TAIL = 1


def path_of(
    trace: ForwardTrace, node_index: NodeIndex, model: nn.Module, loss_origins: set[Origin], route: Sequence[Node]
) -> tuple[Hop, ...]:
    """The hops of a bad value: from an input, forward to the loss, and backward to a parameter.

    `loss_origins` is empty for a finite loss. `route` is the bad gradient's, from its birth.
    """
    birth = node_index.calls.get(route[0]) if route else None
    origins = loss_origins or (trace.records[birth].fed_by if birth else frozenset())
    origins = {origin for origin in origins if origin.kind != "literal"} or origins
    end = trace.records[birth].order if birth and not loss_origins else len(trace.records)
    carried = [
        call
        for call, record in trace.records.items()
        if record.order <= end and record.evidence and not record.fed_by.isdisjoint(origins)
    ]
    # One call may have made several nodes in a row.
    returned = [call for call, _ in groupby(node_index.calls[node] for node in route if node in node_index.calls)]
    leaf = leaf_of(route[-1]) if route else None
    return (
        *(Hop("input", path or "batch") for path in trace.inputs if Origin("input", path) in origins),
        *_abridged([_hop(call, forward=True) for call in carried]),
        *([Hop("loss", "loss")] if loss_origins else []),
        *_abridged([_hop(call, forward=False) for call in returned]),
        *(Hop("parameter", name) for name, parameter in model.named_parameters() if parameter is leaf),
    )


def _hop(call: Call, forward: bool) -> Hop:
    return Hop("forward" if forward else "backward", call.site.op, call.site.file, call.site.line)


def _abridged(hops: list[Hop]) -> list[Hop]:
    left_out = len(hops) - _HEAD - _TAIL
    return hops if left_out < 2 else [*hops[:_HEAD], Hop("elided", f"{left_out} more ops"), *hops[-_TAIL:]]
