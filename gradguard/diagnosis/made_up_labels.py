"""Follow the classes that are made of missing labels, until they are masked or counted.

`y.long()` gives an arbitrary integer for a NaN, and `argmax` gives 0 for a row of them. That concerns its own element
alone, as `y > 0` does, and a mask may still remove it. Once it is counted with the real classes, as for class weights
or an expert's capacity, it changes what they are worth.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradguard.diagnosis.operations import SUMS, family, only_copies_a_shape
from gradguard.diagnosis.orderings import BINNINGS, CONTESTS
from gradguard.records.incident import Site
from gradguard.tensors import is_zero_one

_MASKINGS = family("where masked_fill masked_select getitem setitem index_put mul and logical_and")
_COUNTS = (
    SUMS
    | CONTESTS
    | BINNINGS
    | family("""bincount unique_consecutive count_nonzero nonzero mode amin amax
    std var scatter_reduce index_reduce""")
)


class MadeUpLabels:
    """The tensors of one pass that hold such classes, each with the site of the cast that made them up."""

    def __init__(self) -> None:
        self._casts: WeakKeyDictionary[UntypedStorage, Site] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._casts)

    def add(self, cast: Site, labels: list[Tensor]) -> None:
        """Follow these tensors. A loss is not followed: there each label has met its own element."""
        for tensor in labels:
            if not tensor.requires_grad:
                self._casts[tensor.untyped_storage()] = cast

    def cast_among(self, tensors: list[Tensor]) -> Site | None:
        """The cast behind the first of these tensors that holds made-up labels, if any does."""
        return next(filter(None, (self._casts.get(tensor.untyped_storage()) for tensor in tensors)), None)

    def counted_by(self, op: str, operands: list[Tensor], outputs: list[Tensor]) -> Site | None:
        """Pass the labels among a call's operands on to its results. If it counts them, return their cast."""
        cast = self.cast_among(operands)
        if cast is None or only_copies_a_shape(op):
            return None
        if op in _MASKINGS and any(map(self._is_a_mask, operands)):
            for output in outputs:  # which may be the operand itself
                self._casts.pop(output.untyped_storage(), None)
        elif op in _COUNTS and not (op in CONTESTS and len(operands) > 1):  # `min(a, b)` works by element
            return cast
        else:
            self.add(cast, outputs)
        return None

    def _is_a_mask(self, tensor: Tensor) -> bool:
        """Whether a tensor can mask made-up labels out.

        One that comes of the cast itself, as `label >= 0` does, cannot: it differs from device to device.
        """
        if tensor.untyped_storage() in self._casts:
            return False
        return tensor.dtype is torch.bool or (tensor.is_floating_point() and is_zero_one(tensor))
