"""Reentrant checkpoints, which hide their blocks from the graph.

A replay opens them, by running them as the other kind. A first pass never does, since that kind rounds otherwise.
It also gives a gradient to a tensor that leaves the block by a hook or an attribute, so such a model's stay shut.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard._torch import Edge
from gradguard.records.reasons import Reason
from gradguard.state.random_streams import RandomStreams

HIDES_ITS_BLOCK = Reason(
    "reentrant_checkpoint", "a checkpoint with `use_reentrant=True` may hide the fault, and one with `False` would not"
)


@dataclass
class ReentrantBlocks:
    """What replays have shown of a model's reentrant checkpoints."""

    were_opened: bool = False
    """If so, a swap may lie where a first pass cannot use it."""
    stay_shut: bool = False


class _Block(NamedTuple):
    """One run of a checkpointed function."""

    numbers: range
    """Of its nodes."""
    outputs: set[Edge]


class OpenedBlocks:
    """Runs the reentrant checkpoints of one replayed pass as the other kind, and tells if that changes the gradient."""

    def __init__(self) -> None:
        self._by_number = defaultdict[int, list[_Block]](list)
        self._has_drawn = False
        """Whether a block has drawn from Python's or NumPy's stream.

        Backward then draws anew, and the two kinds use that differently.
        """

    def __bool__(self) -> bool:
        return bool(self._by_number)

    def run(self, function: Any, preserves_draws: bool, *inputs: Any) -> Any:
        """Run a block so that its nodes are in the graph. It takes the arguments of `CheckpointFunction.apply`."""
        first = _torch.next_node_number()
        streams = RandomStreams((), ())
        result = _torch.checkpoint_whole(function, [*inputs], preserves_draws)
        self._has_drawn |= bool(streams.libraries_drawn_from())
        results = result if isinstance(result, tuple) else [result]
        tensors = (value for value in results if isinstance(value, Tensor))
        outputs = {(tensor.grad_fn, tensor.output_nr) for tensor in tensors if tensor.grad_fn is not None}
        block = _Block(range(first, _torch.next_node_number()), outputs)
        for number in block.numbers:
            self._by_number[number].append(block)
        return result

    def change_the_gradient(self, roots: Iterable[Edge], nodes: Iterable[Node]) -> bool:
        """Whether opening the blocks changes this graph's gradient by more than rounding."""
        return self._has_drawn or self._leak_into(roots, nodes)

    def _leak_into(self, roots: Iterable[Edge], nodes: Iterable[Node]) -> bool:
        """Whether this graph uses a tensor that a block made and did not return. As written, that has no gradient."""
        uses = [(-1, edge) for edge in roots]  # each with its user's node number, and -1 is in no block
        for node in nodes:
            uses += ((_torch.node_number(node), (child, slot)) for child, slot in node.next_functions if child)
        return any(
            user not in block.numbers and edge not in block.outputs
            for user, edge in uses
            for block in self._by_number.get(_torch.node_number(edge[0]), ())
        )


def is_a_shut_block(node: Node) -> bool:
    """Whether this is the node of a reentrant checkpoint.

    It adds to the gradients of weights that are not in the graph, and so is never followed or mended.
    """
    return node.name() == "CheckpointFunctionBackward"
