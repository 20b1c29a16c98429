"""Tell a mask from a factor that only happens to hold zeros and ones.

`sin(t * angle)` is all zeros when each angle is, and a saturated gate is 0 or 1 once rounded. Neither selects anything.
"""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from gradguard.diagnosis.invocation import Heard, is_pointwise
from gradguard.diagnosis.operations import family
from gradguard.tensors import floats_in, is_dense, is_zero_one

_MASK_ALGEBRA = family("mul add sub rsub neg abs where masked_fill clamp clamp_min clamp_max clone minimum maximum")
_RESCALING = family("div true_divide")
_DECIDING = family("round floor ceil trunc sign heaviside bernoulli fill zero")
_CURVED = family("softmax softmin softplus normalize std var")
_READS_ONLY_THE_FIRST = family("to type_as view_as expand_as reshape_as")


class Factors:
    """Knows only what the calls that it is told of have made. Any other tensor is the user's own."""

    def __init__(self) -> None:
        self._computed: WeakSet[UntypedStorage] = WeakSet()

    def is_mask(self, factor: Any) -> bool:
        return is_dense(factor) and not self.is_computed(factor) and is_zero_one(factor)

    def note(self, heard: Heard, result: Any) -> None:
        for output in floats_in(heard.outputs(result)):
            if output.requires_grad or self._computes(heard, output):
                self._computed.add(output.untyped_storage())

    def _computes(self, heard: Heard, output: Tensor) -> bool:
        op = heard.op.rstrip("_")
        operands = floats_in(heard.tensors[:1] if op in _READS_ONLY_THE_FIRST else heard.tensors)
        if not operands or op in _DECIDING or op.endswith("_like") or op.startswith("new_"):
            return False
        if any(map(self.is_computed, operands)):
            return True
        return not output.any() if op in _RESCALING else _is_curved(op)  # an image's mask is divided by 255

    def is_computed(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or tensor.untyped_storage() in self._computed


@cache
def _is_curved(op: str) -> bool:
    return op in _CURVED or (is_pointwise(op) and op not in _MASK_ALGEBRA)
