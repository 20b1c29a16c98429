"""The value that each tensor of a wide pass would have had as written.

A tensor that widening may have changed has such a twin, computed by the same ops in the code's own types. Decisions are
read from the twins, and a twin that is not finite shows where the step as written fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradguard import _torch
from gradguard.rules.wider.evidence import Failure
from gradguard.rules.wider.op_call import OpCall
from gradguard.rules.wider.values import WideValues
from gradguard.state.random_streams import RandomStreams
from gradguard.tensors import flattened, is_dense, is_dense_float

RAISED = object()
"""In place of the result of an op that refused its operands."""


@dataclass(frozen=True)
class Lineage:
    """What has happened on the way to a value."""

    is_data: bool = True
    """No weight feeds it, and nothing on its way left its type's range. So it needs no wider type."""
    failures: frozenset[Failure] = frozenset()
    """The calls to blame, if it is not finite as written."""
    has_false_zeros: bool = False
    """As written an overflow has made zeros on its way, as `x / inf` does. They tie, and fail any threshold."""


class Twins:
    """The twins of one pass. A twin belongs to the memory, so views and edits in place need no care of their own."""

    def __init__(self, values: WideValues) -> None:
        self._values = values
        self._twins: WeakKeyDictionary[UntypedStorage, tuple[Tensor, Lineage]] = WeakKeyDictionary()
        """For each storage: all of it as written, as a vector of real numbers, and its lineage."""

    def __bool__(self) -> bool:
        return bool(self._twins)

    def __contains__(self, value: Any) -> bool:
        return is_dense_float(value) and self._entry(value) is not None

    def lineage(self, tensors: Iterable[Tensor]) -> Lineage:
        """The lineage of a result that is computed from these tensors."""
        is_data = True
        has_false_zeros = False
        failures: frozenset[Failure] = frozenset()
        for tensor in tensors:
            is_data &= not tensor.requires_grad
            if entry := self._entry(tensor):
                _, known = entry
                is_data &= known.is_data
                failures |= known.failures
                has_false_zeros |= known.has_false_zeros
        return Lineage(is_data, failures, has_false_zeros)

    def is_data(self, value: Any) -> bool:
        """Whether it has a twin that can stand in for it."""
        return value in self and self.lineage([value]).is_data

    def value(self, tensor: Tensor) -> Tensor:
        """A tensor's value as written, detached. It may share the tensor's memory or the twin's."""
        entry = self._entry(tensor)
        twin = tensor.detach() if entry is None else _laid_out_as(tensor, entry[0])
        return twin.to(self._values.nominal(tensor))

    def prepare_for_edit(self, tensor: Tensor) -> None:
        """Give it a twin of its own, so that the edit can be made to both."""
        if tensor not in self:
            self._twins[tensor.untyped_storage()] = self._narrowed_memory(tensor), Lineage()

    def relabel(self, tensor: Tensor, lineage: Lineage) -> None:
        """Give a tensor's twin another lineage, if it has one."""
        if entry := self._entry(tensor):
            self._twins[tensor.untyped_storage()] = entry[0], lineage

    def keep(self, tensor: Tensor, twin: Tensor, lineage: Lineage, is_ours: bool = False) -> None:
        """Store a tensor's twin. `is_ours` says that nothing else refers to its memory, which then needs no copy."""
        if twin.shape != tensor.shape or not tensor.numel():
            return
        if is_ours and tensor not in self and _layout_of(twin) == _layout_of(tensor):
            memory = _memory_of(twin)
        else:
            entry = self._entry(tensor)
            memory = entry[0] if entry else self._narrowed_memory(tensor)
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # an expanded one takes no write
            _laid_out_as(tensor, memory)[once].copy_(twin[once])
        self._twins[tensor.untyped_storage()] = memory, lineage

    def take_over(self, tensor: Tensor) -> None:
        """Overwrite all of its memory with the values as written."""
        if entry := self._entry(tensor):
            _memory_of(tensor.data).copy_(entry[0])

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Drop the twins of memory that was written with no twin op. Its own values then count as written."""
        for tensor in tensors:
            self._twins.pop(tensor.untyped_storage(), None)

    def _entry(self, tensor: Tensor) -> tuple[Tensor, Lineage] | None:
        entry = self._twins.get(tensor.untyped_storage())
        was_resized = entry is not None and entry[0].numel() != _capacity_of(tensor)
        return None if was_resized else entry

    def _narrowed_memory(self, tensor: Tensor) -> Tensor:
        return _memory_of(tensor.detach()).to(self._values.nominal(tensor).to_real(), copy=True)


def rehearsed(op: OpCall, read: Callable[[Tensor], Tensor]) -> Any:
    """The op's result on other values of its float operands, or `RAISED`.

    It leaves no mark: only what `read` gives for its target is edited, and random streams are put back.
    """
    targets = flattened(op.target)

    def operand(value: Any) -> Any:
        stand_in = read(value) if is_dense_float(value) else value
        is_at_risk = op.may_write_unseen and is_dense(value) and not any(value is target for target in targets)
        return stand_in.clone() if is_at_risk else stand_in

    streams = _streams_of(op) if op.may_draw else None
    try:
        # A checkpoint counts the tensors that are saved, and a selective one the ops that it sees.
        with torch.no_grad(), _torch.without_dispatch_modes():
            return op.with_operands(operand).run()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, OverflowError):
        return RAISED
    finally:
        if streams:
            streams.restore()


def _streams_of(op: OpCall) -> RandomStreams:
    devices = {leaf.device for leaf in op.leaves if isinstance(leaf, Tensor) and not leaf.is_cpu}
    return RandomStreams(devices, [leaf for leaf in op.leaves if isinstance(leaf, torch.Generator)])


def _capacity_of(tensor: Tensor) -> int:
    """How many real numbers its storage holds."""
    return tensor.untyped_storage().nbytes() // tensor.dtype.to_real().itemsize


def _layout_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.stride(), tensor.storage_offset(), _capacity_of(tensor), tensor.is_conj(), tensor.is_neg()


def _memory_of(tensor: Tensor) -> Tensor:
    """All of its storage, as a vector of real numbers."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    memory = tensor.as_strided((_capacity_of(tensor),), (1,), 0)
    return -memory if tensor.is_neg() else memory


def _laid_out_as(tensor: Tensor, memory: Tensor) -> Tensor:
    """The elements of a twin's memory that stand where the tensor's do in its own."""
    if tensor.is_complex():
        memory = torch.view_as_complex(memory.view(-1, 2))
    view = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.is_conj():
        view = view.conj()
    return -view if tensor.is_neg() else view
