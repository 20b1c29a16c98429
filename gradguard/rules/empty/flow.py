"""Follow means over nothing through the rest of a forward pass, to see whether their value can matter.

They stay NaN, so the user's code sees what it would without the guard, and a way that is not followed brings a NaN to
the loss. Beside each NaN that has met only sums and constant factors lies the value that it would have if they were 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradguard import _torch
from gradguard.diagnosis.operations import CONTRACTIONS, SUMS, Operation, family
from gradguard.diagnosis.own_checks import TESTS_FOR_NAN, callers_nan_test
from gradguard.rules.empty import refusals
from gradguard.rules.empty.dependence import Dependence, nonlinearity_of
from gradguard.rules.empty.means import FollowedMean, Reading
from gradguard.tensors import flattened, is_dense, mapped

_BLIND_TO_VALUES = family("isinf new_zeros new_ones new_full new_empty")
"""These take only the shape, type or infinities of their first argument."""
_LIKE_ANOTHER = ("to", "type_as", "view_as", "expand_as", "reshape_as")
"""These read the values of their first argument only."""
_NAN_ABSORBERS = family("nanmean nansum nanmedian nanquantile nan_to_num fmax fmin")
_READS = family("item tolist")
"""Their floats can be followed, as a `Reading`."""
_BLIND_READS = family("__float__ __array__ __dlpack__ numpy")
"""What these give cannot be followed."""
_DECISIONS = family("__bool__ __int__ __index__ is_nonzero equal allclose")


@dataclass
class _PendingOp:
    """An op that takes a followed value, from the look at its operands to the look at its result."""

    op: Operation
    args: Any
    kwargs: dict[str, Any]
    leaves: list[Any]
    """The arguments whose values it may read."""
    found: Dependence
    """How its result will depend on the means."""
    zeroed: tuple[Any, dict[str, Any]] | None
    """Copies of `args` and `kwargs` with the means counted as 0, if any mean is still linear."""


class Flow:
    """Keeps a `Dependence` for each storage that the means have reached, so that views share it."""

    def __init__(self) -> None:
        self.means: list[FollowedMean] = []
        self._held: WeakKeyDictionary[UntypedStorage, Dependence] = WeakKeyDictionary()

    @_torch.without_dispatch_modes()
    def start(self, mean: FollowedMean, result: Tensor) -> None:
        """Follow this mean from now on, beginning with the result that holds it."""
        self.means.append(mean)
        found = Dependence({mean}, is_summed=mean.emptiness.is_summed)
        self._write(result, found, self.as_zero(result).masked_fill(mean.emptiness.mask, 0))

    def dependence_of(self, value: Any) -> Dependence:
        """How a tensor or a number depends on the means. It is a copy, which the caller may change."""
        if isinstance(value, Reading):
            other = dict.fromkeys(value.means, refusals.THROUGH_ITEM)
            return Dependence(other=other, carried=set(value.means) if math.isnan(value) else set())
        held = self._held.get(value.untyped_storage()) if is_dense(value) else None
        if held is None:
            return Dependence()
        # Only the NaNs among several means are empty, but once one is 0 it cannot be told from the rest.
        has_nan = bool(value.isnan().any())
        linear = {mean for mean in held.linear if has_nan or mean.is_counted}
        carried = set(held.carried) if has_nan else set()
        return Dependence(linear, dict(held.other), carried, set(held.handled), held.is_summed and bool(linear))

    def dependence_of_all(self, values: Iterable[Any]) -> Dependence:
        found = Dependence()
        for value in values:
            found.add(self.dependence_of(value))
        return found

    def as_zero(self, value: Any) -> Any:
        """A copy, with the means counted as 0."""
        if not is_dense(value):
            return value
        held = self._held.get(value.untyped_storage())
        value = value.detach()
        if held is None or held.as_zero is None or held.as_zero.dtype is not value.dtype:
            return value.clone()
        return torch.where(value.isnan(), _part_of(held.as_zero, value), value)

    def prepare(self, op: Operation, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], Any] | None:
        """Look at an op's operands before it runs. None if it takes nothing that is followed.

        What it returns takes the op's result, and gives the one for the user.
        """
        leaves = flattened((args, kwargs))
        if op.name in _BLIND_TO_VALUES or op.name.endswith("_like"):
            leaves = leaves[1:]  # which may hold a value to fill with
        if not any(map(self._may_depend, leaves)):
            return None
        if op.name in _LIKE_ANOTHER:
            leaves = leaves[:1]
        with _torch.without_dispatch_modes():
            found = self._dependence_after(op, leaves, kwargs)
            zeroed = mapped(self.as_zero, (args, kwargs)) if found.linear else None
        if found.linear and (op.name in SUMS or op.name in CONTRACTIONS):
            found.is_summed = True
        if not (found.means or found.handled):
            return None
        return partial(self._finish, _PendingOp(op, args, kwargs, leaves, found, zeroed))

    def _dependence_after(self, op: Operation, leaves: list[Any], kwargs: dict[str, Any]) -> Dependence:
        """How the op's result will depend on the means. It tells them if the op tests them for NaN."""
        found = Dependence()
        carriers = []
        for leaf in leaves:
            own = self.dependence_of(leaf)
            found.add(own)
            if own.linear:
                carriers.append(leaf)

        is_compared_with_itself = op.name in ("eq", "ne") and leaves[0] is leaves[-1]
        is_a_test = op.name in TESTS_FOR_NAN or is_compared_with_itself
        absorbs_nans = op.name in _NAN_ABSORBERS
        if is_a_test or absorbs_nans:
            found.meet_a_test_for_nan()
        if is_a_test or absorbs_nans or _is_read_for_a_test(op):
            self._note_singling_out(carriers)
        if is_a_test:  # which tells nothing of the value, so a branch on it is no doubt
            found = Dependence(handled=found.handled)
        elif doubt := nonlinearity_of(op, leaves, kwargs, carriers, found.is_summed):
            found.spoil(doubt)
        if absorbs_nans:
            found.carried = set()
        return found

    def _finish(self, pending: _PendingOp, result: Any) -> Any:
        """Pass the dependence on to the op's result. Returns the result for the user."""
        op = pending.op
        is_edit = op.in_place or bool(pending.kwargs.get("inplace"))
        if not is_edit and not any(isinstance(leaf, Tensor) for leaf in flattened(result)):
            return _read(op.name, pending.found.means, result)

        outputs = flattened(pending.args[0] if is_edit else result)
        may_give_views = not is_edit and "out" not in pending.kwargs
        viewable = {leaf.untyped_storage() for leaf in pending.leaves if is_dense(leaf)} if may_give_views else set()
        are_views = all(is_dense(output) and output.untyped_storage() in viewable for output in outputs)
        with _torch.without_dispatch_modes():
            if are_views:  # whose storage has its dependence already
                self._note_indices(pending.leaves[1:])
            else:
                self._write_outputs(pending, outputs, is_edit)
        return result

    def _note_indices(self, arguments: list[Any]) -> None:
        """A mean that chooses which view is taken decides, as it would in a branch."""
        for argument in arguments:
            if is_dense(argument) and not argument.is_floating_point():
                _read("__index__", self.dependence_of(argument).means, None)

    def _write_outputs(self, pending: _PendingOp, outputs: list[Any], is_edit: bool) -> None:
        """Give each output its dependence. Running the op again on the zeroed copies tells what its NaNs would be."""
        values = [None] * len(outputs)
        if pending.zeroed is not None:
            args, kwargs = pending.zeroed
            again = pending.op.function(*args, **kwargs)
            values = flattened(args[0] if is_edit else again)
        for output, value in zip(outputs, values, strict=True):
            if is_dense(output):
                self._write(output, pending.found, value)

    def _note_singling_out(self, tested: list[Tensor]) -> None:
        """Mark the means that are tested for NaN by themselves, as code does that leaves empty ones out.

        A test of a whole loss only guards the run, and a whole loss would not be 0.
        """
        for tensor in filter(is_dense, tested):
            if (self.as_zero(tensor) == 0).any():
                for mean in self.dependence_of(tensor).linear:
                    mean.is_singled_out = True

    def count_as_zero(self, only: Iterable[Tensor] | None = None) -> None:
        """Put the values in place, unseen by autograd: everywhere, or in these and in means' weights."""
        chosen = None if only is None else {tensor.untyped_storage() for tensor in only if is_dense(tensor)}
        for storage, held in list(self._held.items()):
            is_due = chosen is None or storage in chosen or not held.is_summed
            if is_due and held.as_zero is not None and all(mean.is_counted for mean in held.linear):
                values = held.as_zero.new_empty(0).set_(storage)
                values.copy_(torch.where(values.isnan(), held.as_zero, values))
                held.as_zero = None

    def close(self) -> None:
        """End the pass, and let go of all that it has followed."""
        for mean in self.means:  # the user may keep a reading, which must not keep the graph
            mean.nodes = []
            mean.was_read = False
        self.means = []
        self._held.clear()

    def _may_depend(self, value: Any) -> bool:
        return isinstance(value, Reading) or (is_dense(value) and value.untyped_storage() in self._held)

    def _write(self, output: Tensor, found: Dependence, value: Tensor | None) -> None:
        """Add a dependence to the output's storage. `value` is the output with the means as 0, if that is known."""
        storage = output.untyped_storage()
        held = self._held.setdefault(storage, Dependence())
        held.add(found)
        if value is None or not output.is_floating_point():
            if found.linear or not held.linear.isdisjoint(found.other):
                held.spoil(next(iter(found.other.values()), refusals.ROUNDED))
            return
        if held.as_zero is None:
            held.as_zero = output.new_full((storage.nbytes() // output.element_size(),), torch.nan)
        _part_of(held.as_zero, output).copy_(value.masked_fill(~output.isnan(), torch.nan))


def _part_of(whole: Tensor, view: Tensor) -> Tensor:
    """The elements of `whole`, which stands for a storage, that `view` has of its own storage."""
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())


def _is_read_for_a_test(op: Operation) -> bool:
    """Whether the op hands a value to Python for a test such as `math.isnan`."""
    return op.name in _READS | _BLIND_READS and callers_nan_test() is not None


def _read(name: str, means: frozenset[FollowedMean], result: Any) -> Any:
    """Tell the means that an op has handed their value to Python. Returns the result for the user."""
    are_floats = all(isinstance(leaf, float) for leaf in flattened(result))
    for mean in means:
        mean.was_read |= name in _READS or name in _BLIND_READS
        mean.decides |= name in _DECISIONS or (name in _READS and not are_floats)
    return Reading.of(result, means) if name in _READS else result
