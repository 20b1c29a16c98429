"""What a pass knows of an autograd node, kept on the node itself so that it lasts just as long.

Between two backward passes of a plain loop there may be a validation, whose graphs must not be kept alive. And a
backward pass may reach a graph that was made before another, as a GAN's does.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradguard.diagnosis.evidence import Operands
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.graph import Call, Graph, made_since
from gradguard.diagnosis.open_trace import OpenTrace
from gradguard.repair.context import Pass
from gradguard.repair.mending.mending_pass import Unmoved

_KEY = "gradguard"


@dataclass(slots=True)
class Note:
    """What is known of one node: the call that made it, and by index what is special about its outputs."""

    call: Call
    trace: ForwardTrace | None
    operands: Operands | None
    bad_outputs: dict[int, Tensor] = field(default_factory=dict)
    inert: dict[int, Unmoved] = field(default_factory=dict)
    first_node: int | None = None
    """Set where only a call's last nodes have the note, which then speaks for those from this number on."""


def leave_on(outputs: list[Tensor], note: Note) -> None:
    """Put the note on the nodes of a call's results, where that call has made them."""
    is_new = made_since(note.first_node or 0)
    for node in (output.grad_fn for output in outputs):
        if node is not None and is_new(node):
            _metadata(node)[_KEY] = note


def leave(run: Pass) -> None:
    """Move all that the pass holds of nodes to the nodes."""
    node_index = run.node_index
    records = run.trace.records if run.trace else {}
    for node, call in node_index.calls.items():
        _metadata(node)[_KEY] = Note(call, run.trace, records[call].operands if call in records else None)
    for call in records.keys() & node_index.calls.values():
        records[call].operands = None
    for (node, index), mask in node_index.bad_outputs.items():
        if note := _metadata(node).get(_KEY):
            note.bad_outputs[index] = mask
    for (node, index), unmoved in run.inert.items():
        if note := _metadata(node).get(_KEY):
            note.inert[index] = unmoved
    forget(run)


def forget(run: Pass) -> None:
    """Drop all that the pass holds of nodes, so that it keeps no graph alive."""
    for holder in (run.node_index.calls, run.node_index.bad_outputs, run.inert):
        holder.clear()


def of(graph: Graph, are_needed_again: bool) -> dict[Node, Note]:
    """The notes on a graph's nodes. They are taken off, unless another backward pass will need them."""
    take: Any = dict.get if are_needed_again else dict.pop
    return {node: note for node in graph.nodes if (note := take(_metadata(node), _KEY, None))}


def read(notes: dict[Node, Note], run: Pass) -> None:
    """Give the pass back what these notes say, for a backward pass through their nodes."""
    node_index = run.node_index
    trace = run.trace
    for node, note in notes.items():
        nodes_of_call = [node] if note.first_node is None else _made_with(node, note.first_node)
        node_index.calls |= dict.fromkeys(nodes_of_call, note.call)
        node_index.bad_outputs |= {(node, index): mask for index, mask in note.bad_outputs.items()}
        run.inert |= {(node, index): unmoved for index, unmoved in note.inert.items()}
        if isinstance(trace, OpenTrace):
            if note.call not in trace.records and note.trace is not None:
                trace.continue_from(note.trace)
            if note.call not in trace.records:  # it was made before the wait began
                trace.add_finite(note.call, trace.context_of(note.call.site.op))
            trace.records[note.call].operands = note.operands


def _metadata(node: Any) -> dict[str, Note]:
    return node.metadata  # which torch declares as a method


def _made_with(last: Node, first_number: int) -> set[Node]:
    """All the nodes of the call that ended with this one."""
    found = {last}
    pending = [last]
    is_new = made_since(first_number)
    while pending:
        new = {child for child, _ in pending.pop().next_functions if child is not None and is_new(child)} - found
        found |= new
        pending += new
    return found
