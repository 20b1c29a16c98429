"""Tell a mask from a factor that only happens to hold zeros and ones.

`sin(t * angle)` is all zeros when each angle is, and a saturated gate is 0 or 1 once rounded. Neither selects anything.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage, nn

from gradguard.diagnosis.invocation import Heard, is_pointwise
from gradguard.diagnosis.operations import family
from gradguard.tensors import floats_in, is_dense, is_zero_one

# Of masks, these make a mask.
_MASK_ALGEBRA = family("""mul add sub rsub neg abs sign where masked_fill clamp clamp_min clamp_max clone minimum
    maximum""")
_RESCALING = family("div true_divide")
"""Curved only if all is zero, since an image's mask is divided by 255."""
_DECIDING = family("round floor ceil trunc heaviside bernoulli fill zero")
"""Their zeros and ones are meant, whatever the operands were."""
_CURVED = family("softmax softmin softplus normalize std var")
_READS_ONLY_THE_FIRST = family("to type_as view_as expand_as reshape_as")


class Factors:
    """Follows which tensors of a pass were computed, and so are no masks whatever they hold.

    It knows only what the calls that it is told of have made. Any other tensor is the user's own.
    """

    def __init__(self) -> None:
        self._learned: WeakSet[UntypedStorage] = WeakSet()
        self._curved: WeakSet[UntypedStorage] = WeakSet()
        """Constants that come of a function such as `sin`, whose zeros and ones are values like any other."""

    def note_weights(self, weights: Iterable[Tensor]) -> None:
        """Mark the weights' memory as learned. `weight.data` is no call, and is known only by that."""
        trained = (weight for weight in weights if weight.requires_grad and not nn.parameter.is_lazy(weight))
        self._learned.update(weight.untyped_storage() for weight in trained if is_dense(weight))

    def is_learned(self, tensor: Tensor) -> bool:
        """Whether it moves with the weights, even if it has been detached."""
        return tensor.requires_grad or tensor.untyped_storage() in self._learned

    def is_computed(self, tensor: Tensor) -> bool:
        return self.is_learned(tensor) or tensor.untyped_storage() in self._curved

    def is_mask(self, factor: Any) -> bool:
        return is_dense(factor) and not self.is_computed(factor) and is_zero_one(factor)

    def note(self, heard: Heard, result: Any) -> None:
        """Pass on to a call's results what is known of its operands."""
        for output in floats_in(heard.outputs(result)):
            if output.requires_grad:
                self._learned.add(output.untyped_storage())
            else:
                self._note_constant(heard, output)

    def _note_constant(self, heard: Heard, output: Tensor) -> None:
        op = heard.op.rstrip("_")
        operands = floats_in(heard.tensors[:1] if op in _READS_ONLY_THE_FIRST else heard.tensors)
        if not operands or op in _DECIDING:
            return
        if op.endswith("_like") or op.startswith("new_"):  # these read no values
            return
        if any(map(self.is_learned, operands)):
            self._learned.add(output.untyped_storage())
        elif any(map(self.is_computed, operands)):
            self._curved.add(output.untyped_storage())
        else:
            is_curved = not output.any() if op in _RESCALING else _is_curved(op)
            if is_curved:
                self._curved.add(output.untyped_storage())


@cache
def _is_curved(op: str) -> bool:
    return op in _CURVED or (is_pointwise(op) and op not in _MASK_ALGEBRA)
