"""`error * mask` is NaN where the error is, even if the mask is zero there. The user meant a selection."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from gradguard.diagnosis.invocation import Invocation, is_pointwise
from gradguard.tensors import is_dense, is_zero_one

_PRODUCTS = frozenset({"mul", "mul_", "rmul", "multiply", "multiply_"})
_MASK_ALGEBRA = frozenset({"mul", "add", "sub", "where", "masked_fill", "clamp", "clone", "minimum", "maximum"})


class MaskProducts:
    def __init__(self) -> None:
        self._computed_zeros: WeakSet[UntypedStorage] = WeakSet()

    def note_computed_zeros(self, invocation: Invocation, outputs: list[Tensor]) -> None:
        """`sin(t * angle)` is all zeros when each angle is. It looks like an empty mask, but is a factor of a limit."""
        op = invocation.site.op.rstrip("_")
        constants = [output for output in outputs if not output.requires_grad]
        if not constants:
            return
        inherited = any(tensor.untyped_storage() in self._computed_zeros for tensor in invocation.inputs)
        if inherited or (invocation.inputs and is_pointwise(op) and op not in _MASK_ALGEBRA):
            self._computed_zeros.update(each.untyped_storage() for each in constants if not each.any())

    def let_through(self, invocation: Invocation, result: Any) -> Tensor | None:
        """The NaNs in a product that its 0/1 mask was meant to remove."""
        if invocation.site.op not in _PRODUCTS or not invocation.bad_inputs:
            return None
        for factor in (*invocation.args, *invocation.kwargs.values()):
            if self._is_mask(factor) and (unwanted := result.isnan() & (factor == 0)).any():
                return unwanted
        return None

    def _is_mask(self, factor: Any) -> bool:
        if not is_dense(factor) or factor.requires_grad or factor.untyped_storage() in self._computed_zeros:
            return False
        return is_zero_one(factor)


def remove(unwanted: Tensor, product: Tensor) -> None:
    """Unseen by autograd: a product's backward does not read its result."""
    product.data.masked_fill_(unwanted, 0)
