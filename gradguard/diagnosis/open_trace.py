"""The trace of a pass that was handed no batch, and that most likely has no fault."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard.diagnosis.backward_trace import BackwardTrace, Gradients
from gradguard.diagnosis.evidence import gather
from gradguard.diagnosis.forward_trace import CallRecord, ForwardTrace, Origin, Provenance
from gradguard.diagnosis.graph import Call, Graph, has_side_effects
from gradguard.diagnosis.invocation import BadValue
from gradguard.diagnosis.operations import family
from gradguard.diagnosis.quick_sites import QuickCallStack
from gradguard.ops import all_finite
from gradguard.tensors import is_dense, non_finite

_MOST_ITEMS = 32
_ENDS_OF_MEANS = family("div divide true_divide mul mean nanmean")


class OpenTrace(ForwardTrace):
    was_given_the_batch = False

    def __init__(self, model: nn.Module, microbatch: int) -> None:
        super().__init__(model, [], microbatch)
        self._model = model

    def lost_a_number(self, tensor: Tensor) -> bool:
        """Only a replay tells a mean over nothing from another 0/0, so any may be one."""
        births = (each.source for each in self.provenance_of(tensor).nan if each.kind == "computed")
        may_be_empty = any(isinstance(each, Call) and each.site.op.rstrip("_") in _ENDS_OF_MEANS for each in births)
        return may_be_empty or super().lost_a_number(tensor)

    def context_of(self, op: str) -> QuickCallStack:
        return QuickCallStack(op, self._module_paths)

    def add_finite(self, call: Call, context: QuickCallStack) -> None:
        """A call that met and made only finite values."""
        self.records[call] = CallRecord(len(self.records), context, frozenset(), False)

    def add_input(self, bad: BadValue) -> None:
        """A bad value that no traced call made is an input, named after a variable that holds it."""
        tensor = bad.tensor
        if tensor.requires_grad or self._stored(tensor) != Provenance():
            return
        if any(is_dense(each) and _share_memory(each, tensor) for each in self._model.buffers()):
            return
        name, whole = _variable_holding(tensor) or ("", tensor)
        self._batch_size = self._batch_size or (len(whole) if whole.dim() else None)
        self.inputs.setdefault(name, (bad, gather(non_finite(whole), None)))
        origin = frozenset({Origin("input", name)})
        self._merge(tensor, Provenance(origin, origin))

    def continue_from(self, earlier: ForwardTrace) -> None:
        """A backward pass has reached a graph that was made before this trace began."""
        for order, record in enumerate(reversed(earlier.records.values()), start=1):
            record.order = -order
        self.records = earlier.records | self.records
        self.inputs = earlier.inputs | self.inputs


def _variable_holding(tensor: Tensor) -> tuple[str, Tensor] | None:
    """The outermost of those that hold the same elements: a loop's names say more than a layer's."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not (frame.f_globals.get("__name__") or "").startswith(("torch.", "gradguard.")):
            named = [(name + path, each) for name, value in frame.f_locals.items() for path, each in _held_by(value)]
            same = (each for each in named if each[1].numel() == tensor.numel() and _share_memory(each[1], tensor))
            found = min(same, key=lambda each: len(each[0]), default=found)
        frame = frame.f_back
    return found


def _held_by(value: object) -> list[tuple[str, Tensor]]:
    items: list[tuple[str, object]] = [("", value)]
    if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        items = [(f"[{key!r}]", each) for key, each in (value.items() if isinstance(value, dict) else enumerate(value))]
    return [(path, each) for path, each in items if isinstance(each, Tensor) and is_dense(each)]


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr()


class ScaledSurvey(BackwardTrace):
    """Also tells a fault from an overflow of the loss scale, while the node still has its saved tensors."""

    def __init__(self, graph: Graph, is_fatal: Callable[[Node], bool], can_rerun: bool, scale: Tensor | None) -> None:
        super().__init__(graph, is_fatal)
        self._can_rerun, self._scale = can_rerun, scale
        self.overflowed: set[Node] = set()
        """Those of `born` that a lower scale may cure."""

    @property
    def is_clean(self) -> bool:
        return not self._bad

    def _scan(self, node: Node, gradients: Gradients, cotangents: Gradients) -> None:
        if all_finite(gradients):
            return
        super()._scan(node, gradients, cotangents)
        if self._scale is not None and node in self.born and self._overflows(node, gradients, cotangents):
            self.overflowed.add(node)

    @torch.no_grad()
    def _overflows(self, node: Node, gradients: Gradients, cotangents: Gradients) -> bool:
        assert self._scale is not None
        if self._can_rerun and not has_side_effects(node):
            scale = self._scale.item()
            try:
                return all_finite(
                    _torch.run_node(node, [each if each is None else each / scale for each in cotangents])
                )
            except RuntimeError:
                pass
        return not any(each.isnan().any() for each in gradients if each is not None and is_dense(each))
