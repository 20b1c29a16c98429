"""One mean over nothing in one pass, and the Python numbers that are read from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradguard.diagnosis.backward_trace import Gradients
from gradguard.diagnosis.graph import Call, NodeIndex, made_since
from gradguard.diagnosis.invocation import Invocation
from gradguard.diagnosis.means import Emptiness
from gradguard.diagnosis.watched_numbers import WatchedNumber
from gradguard.repair.shadows import Shadow
from gradguard.tensors import all_set


@dataclass(eq=False)
class FollowedMean:
    """One call's mean over nothing, and what the pass has done with it so far."""

    call: Call
    emptiness: Emptiness
    nodes: list[Node] = field(default_factory=list)
    """The autograd nodes at which its gradient is cut, once it counts as 0."""
    in_base: Tensor | None = None
    """Its elements within the tensor that it was written to through a view."""
    is_counted: bool = False
    """Whether it has become 0. Until then it is NaN, and the pass is the user's own."""
    decides: bool = False
    """Whether Python code has compared it, or branched on it."""
    is_tested: bool = False
    """Whether it has met an op that treats NaN in a way of its own."""
    is_singled_out: bool = False
    """Whether it has met such an op by itself, and not as a term of a sum."""
    was_read: bool = False
    """Whether it has left torch as a Python number or an array, in a pass that is still running."""

    @staticmethod
    def made_by(call: Call, invocation: Invocation, result: Tensor, emptiness: Emptiness) -> FollowedMean:
        """The mean that this call has just given."""
        (whole,) = invocation.outputs(result)
        mean = FollowedMean(call, emptiness)
        if whole is not result:
            shadow = Shadow(whole, False)
            shadow.write(result, emptiness.mask)
            mean.in_base = shadow.read(whole)
        node_index = NodeIndex()
        node_index.add(call, [whole], made_since(invocation.first_node))
        nodes = list(node_index.calls)
        mean.nodes = nodes if all_set(emptiness.mask) else nodes[:1]
        return mean

    def count_as_zero(self) -> None:
        """Cut its gradient, since a constant passes none back. The caller puts the 0 in place."""
        if not self.is_counted:
            for node in self.nodes:
                node.register_hook(partial(_cut, self.emptiness.mask, self.in_base))
        self.is_counted = True


def _cut(empty: Tensor, in_base: Tensor | None, gradients: Gradients, _: Gradients) -> Gradients:
    """A node's hook, which zeroes the gradient of each element that feeds only empty results."""

    def cut(index: int, gradient: Tensor) -> Tensor:
        if index == 0 and in_base is not None:
            return gradient.masked_fill(in_base, 0)
        if all_set(empty):
            return torch.zeros_like(gradient)
        real_results = (~empty).sum_to_size(gradient.shape).to(gradient.device)  # an operand may be broadcast
        return gradient.masked_fill(real_results == 0, 0)

    return tuple(None if gradient is None else cut(index, gradient) for index, gradient in enumerate(gradients))


class Reading(WatchedNumber):
    """What `item` gives for a value that depends on such means. Logging it is harmless; comparing it is not."""

    means: frozenset[FollowedMean]

    @staticmethod
    def of(value: Any, means: frozenset[FollowedMean]) -> Any:
        """The value with each float in it made a reading of these means."""
        if isinstance(value, list):
            return [Reading.of(item, means) for item in value]
        if not isinstance(value, float):
            return value
        reading = Reading(value)
        reading.means = means
        return reading

    def carried(self, result: Any, operands: tuple[Any, ...]) -> Any:
        means = self.means.union(*(operand.means for operand in operands if isinstance(operand, Reading)))
        means = frozenset(mean for mean in means if mean.was_read)  # which ends with its pass
        return Reading.of(result, means) if means else result

    def compared(self, name: str) -> float:
        for mean in self.means:
            mean.decides = True
        return float(self)
