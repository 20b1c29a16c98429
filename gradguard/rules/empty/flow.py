"""Follow means over nothing through the rest of a forward pass, to see whether their value can matter.

They stay NaN, so the user's code sees what it would without the guard, and a way that is not followed brings a NaN to
the loss. Beside each NaN that has met only sums and constant factors lies the value that it would have if they were 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradguard import _torch
from gradguard.diagnosis.operations import ASSEMBLIES, CONTRACTIONS, REARRANGEMENTS, SUMS, Operation, family
from gradguard.diagnosis.own_checks import TESTS_FOR_NAN, callers_nan_test
from gradguard.rules.empty.means import EmptyMean, Reading
from gradguard.tensors import flattened, is_dense, mapped

_ADDITIVE = REARRANGEMENTS | ASSEMBLIES | SUMS | {"add", "sub"}
_PRODUCTS = CONTRACTIONS | {"mul", "div"}
_BLIND_TO_VALUES = family("isinf new_zeros new_ones new_full new_empty")
_NAN_ABSORBERS = family("nanmean nansum nanmedian nanquantile nan_to_num fmax fmin")
_READS = family("item tolist")
_BLIND_READS = family("__float__ __array__ __dlpack__ numpy")
_DECISIONS = family("__bool__ __int__ __index__ is_nonzero equal allclose")


@dataclass
class Dependence:
    """How a value depends on means over nothing."""

    linear: set[EmptyMean] = field(default_factory=set)
    other: dict[EmptyMean, str] = field(default_factory=dict)
    """Each with the first thing on its way that is no sum and no constant factor."""
    carried: set[EmptyMean] = field(default_factory=set)
    """Those among `other` whose NaN may still be in the value."""
    handled: set[EmptyMean] = field(default_factory=set)
    """Those that were tested for NaN on the way, or went through an op that leaves NaN out."""
    is_summed: bool = False
    """Until it is, these are a mean's weights, and their product with learned terms is the mean itself."""
    as_zero: Tensor | None = None
    """For a whole storage: what its NaNs would be. It is NaN itself wherever that is not known."""

    @property
    def means(self) -> frozenset[EmptyMean]:
        return frozenset(self.linear | self.other.keys())

    def add(self, more: Dependence) -> None:
        self.linear |= more.linear
        self.other = more.other | self.other
        self.carried |= more.carried
        self.handled |= more.handled
        self.is_summed |= more.is_summed

    def spoil(self, how: str) -> None:
        self.other = dict.fromkeys(self.linear, how) | self.other
        self.carried |= self.linear
        self.linear = set()
        self.as_zero = None

    def meet_a_test_for_nan(self) -> None:
        for mean in self.means:
            mean.is_tested = True
        self.handled |= self.linear | self.carried


class Flow:
    def __init__(self) -> None:
        self.means: list[EmptyMean] = []
        self._held: WeakKeyDictionary[UntypedStorage, Dependence] = WeakKeyDictionary()

    @_torch.without_dispatch_modes()
    def start(self, mean: EmptyMean, result: Tensor) -> None:
        self.means.append(mean)
        found = Dependence({mean}, is_summed=mean.emptiness.is_summed)
        self._write(result, found, self.as_zero(result).masked_fill(mean.emptiness.mask, 0))

    def dependence_of(self, value: Any) -> Dependence:
        if isinstance(value, Reading):
            other = dict.fromkeys(value.means, "it leaves the graph through `item` and comes back")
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
        held, value = self._held.get(value.untyped_storage()), value.detach()
        if held is None or held.as_zero is None or held.as_zero.dtype is not value.dtype:
            return value.clone()
        return torch.where(value.isnan(), _part_of(held.as_zero, value), value)

    def prepare(self, op: Operation, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], Any] | None:
        """Call before an op. What it returns takes the op's result, and gives the one for the user."""
        leaves = flattened((args, kwargs))
        if op.name in _BLIND_TO_VALUES or op.name.endswith("_like"):
            leaves = leaves[1:]  # which may hold a value to fill with
        if not any(map(self._may_depend, leaves)):
            return None
        if op.name in ("to", "type_as", "view_as", "expand_as", "reshape_as"):
            leaves = leaves[:1]
        found, carriers = Dependence(), []
        with _torch.without_dispatch_modes():
            for leaf in leaves:
                found.add(each := self.dependence_of(leaf))
                carriers += [leaf] * bool(each.linear)
            is_a_test = op.name in TESTS_FOR_NAN or (op.name in ("eq", "ne") and leaves[0] is leaves[-1])
            if is_a_test or op.name in _NAN_ABSORBERS:
                found.meet_a_test_for_nan()
            if is_a_test or op.name in _NAN_ABSORBERS or _is_read_for_a_test(op):
                self._note_singling_out(carriers)
            if is_a_test:  # which tells nothing of the value, so a branch on it is no doubt
                found = Dependence(handled=found.handled)
            elif how := _nonlinearity(op, leaves, kwargs, carriers, found.is_summed):
                found.spoil(how)
            if op.name in _NAN_ABSORBERS:
                found.carried = set()
            copies = mapped(self.as_zero, (args, kwargs)) if found.linear else None
        found.is_summed |= bool(found.linear) and (op.name in SUMS or op.name in CONTRACTIONS)
        is_edit = op.in_place or bool(kwargs.get("inplace"))

        def finish(result: Any) -> Any:
            if not any(isinstance(each, Tensor) for each in flattened(result)) and not is_edit:
                return _read(op.name, found.means, result)
            read = set() if is_edit or "out" in kwargs else {x.untyped_storage() for x in leaves if is_dense(x)}
            outputs = flattened(args[0] if is_edit else result)
            if all(is_dense(each) and each.untyped_storage() in read for each in outputs):
                with _torch.without_dispatch_modes():
                    for index in (each for each in leaves[1:] if is_dense(each) and not each.is_floating_point()):
                        _read("__index__", self.dependence_of(index).means, None)
                return result  # views
            with _torch.without_dispatch_modes():
                values = [None] * len(outputs)
                if copies is not None:
                    again = op.function(*copies[0], **copies[1])
                    values = flattened(copies[0][0] if is_edit else again)
                for output, value in zip(outputs, values, strict=True):
                    if is_dense(output):
                        self._write(output, found, value)
            return result

        return finish if found.means or found.handled else None

    def _note_singling_out(self, tested: list[Tensor]) -> None:
        """A test of a whole loss only guards the run. One of the mean alone is how the code leaves empty ones out."""
        for tensor in filter(is_dense, tested):
            if (self.as_zero(tensor) == 0).any():
                for mean in self.dependence_of(tensor).linear:
                    mean.is_singled_out = True

    def count_as_zero(self, only: Iterable[Tensor] | None = None) -> None:
        """Put the values in place, unseen by autograd: everywhere, or in these and in means' weights."""
        chosen = None if only is None else {each.untyped_storage() for each in only if is_dense(each)}
        for storage, held in list(self._held.items()):
            is_due = chosen is None or storage in chosen or not held.is_summed
            if is_due and held.as_zero is not None and all(mean.is_counted for mean in held.linear):
                values = held.as_zero.new_empty(0).set_(storage)
                values.copy_(torch.where(values.isnan(), held.as_zero, values))
                held.as_zero = None

    def close(self) -> None:
        for mean in self.means:  # the user may keep a reading, which must not keep the graph
            mean.nodes, mean.was_read = [], False
        self.means = []
        self._held.clear()

    def _may_depend(self, value: Any) -> bool:
        return isinstance(value, Reading) or (is_dense(value) and value.untyped_storage() in self._held)

    def _write(self, output: Tensor, found: Dependence, value: Tensor | None) -> None:
        storage = output.untyped_storage()
        held = self._held.setdefault(storage, Dependence())
        held.add(found)
        if value is None or not output.is_floating_point():
            if found.linear or not held.linear.isdisjoint(found.other):
                held.spoil(next(iter(found.other.values()), "it is rounded"))
            return
        if held.as_zero is None:
            held.as_zero = output.new_full((storage.nbytes() // output.element_size(),), torch.nan)
        _part_of(held.as_zero, output).copy_(value.masked_fill(~output.isnan(), torch.nan))


def _part_of(whole: Tensor, view: Tensor) -> Tensor:
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())


def _is_read_for_a_test(op: Operation) -> bool:
    return op.name in _READS | _BLIND_READS and callers_nan_test() is not None


def _nonlinearity(
    op: Operation, leaves: list[Any], kwargs: dict[str, Any], carriers: list[Tensor], is_summed: bool
) -> str | None:
    """What makes this op's gradient, or its result's, depend on the values of `carriers`."""
    if not carriers:
        return None
    if op.name not in _ADDITIVE | _PRODUCTS or "out" in kwargs or kwargs.get("rounding_mode"):
        return f"it goes through `{op.name}`"
    if op.name in _ADDITIVE:
        return None
    if op.name == "div" and (op.is_reflected or carriers[0] is not leaves[0] or len(carriers) > 1):
        return "something is divided by it"
    if len(carriers) > 1:
        return "it is multiplied by itself, or by another such mean"
    if is_summed and any(getattr(each, "requires_grad", False) and each is not carriers[0] for each in leaves):
        return "it scales a learned factor"
    return None


def _read(name: str, means: frozenset[EmptyMean], result: Any) -> Any:
    are_floats = all(isinstance(each, float) for each in flattened(result))
    for mean in means:
        mean.was_read |= name in _READS or name in _BLIND_READS
        mean.decides |= name in _DECISIONS or (name in _READS and not are_floats)
    return Reading.of(result, means) if name in _READS else result
