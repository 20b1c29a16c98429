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
class EmptyMean:
    call: Call
    emptiness: Emptiness
    nodes: list[Node] = field(default_factory=list)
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

    @staticmethod
    def made_by(call: Call, invocation: Invocation, result: Tensor, emptiness: Emptiness) -> EmptyMean:
        (whole,), mean, node_index = invocation.outputs(result), EmptyMean(call, emptiness), NodeIndex()
        if whole is not result:
            shadow = Shadow(whole, False)
            shadow.write(result, emptiness.mask)
            mean.in_base = shadow.read(whole)
        node_index.add(call, [whole], made_since(invocation.first_node))
        mean.nodes = list(node_index.calls)[: None if all_set(emptiness.mask) else 1]
        return mean

    def count_as_zero(self) -> None:
        """A constant passes no gradient back."""
        if not self.is_counted:
            for node in self.nodes:
                node.register_hook(partial(_cut, self.emptiness.mask, self.in_base))
        self.is_counted = True


def _cut(empty: Tensor, in_base: Tensor | None, gradients: Gradients, _: Gradients) -> Gradients:
    def cut(index: int, gradient: Tensor) -> Tensor:
        if index == 0 and in_base is not None:
            return gradient.masked_fill(in_base, 0)
        if all_set(empty):
            return torch.zeros_like(gradient)
        return gradient.masked_fill((~empty).sum_to_size(gradient.shape).to(gradient.device) == 0, 0)

    return tuple(None if each is None else cut(index, each) for index, each in enumerate(gradients))


class Reading(WatchedNumber):
    """What `item` gives for a value that depends on such means. Logging it is harmless; comparing it is not."""

    means: frozenset[EmptyMean]

    @staticmethod
    def of(value: Any, means: frozenset[EmptyMean]) -> Any:
        if isinstance(value, list):
            return [Reading.of(each, means) for each in value]
        if not isinstance(value, float):
            return value
        reading = Reading(value)
        reading.means = means
        return reading

    def carried(self, result: Any, operands: tuple[Any, ...]) -> Any:
        means = self.means.union(*(each.means for each in operands if isinstance(each, Reading)))
        means = frozenset(mean for mean in means if mean.was_read)  # which ends with its pass
        return Reading.of(result, means) if means else result

    def compared(self, name: str) -> float:
        for mean in self.means:
            mean.decides = True
        return float(self)
