"""Keep the `Terms` of each value of a forward pass, op by op. It never waits for the device."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradguard import _torch
from gradguard.diagnosis.derivation import Derivation, is_followed, with_a_part_replaced
from gradguard.diagnosis.invocation import is_pointwise
from gradguard.diagnosis.operations import Operation, family
from gradguard.diagnosis.terms import Terms
from gradguard.tensors import flattened, is_dense

_CURVED = family("softmax softmin softplus std var normalize cdist prod cumprod logsumexp")
_MASK_ALGEBRA = family("minimum clamp_max round floor ceil")


class Ledger:
    """The terms of the tensors of one forward pass. Call `before` and `after` around each op."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()
        """For each tensor, its terms and the version that they describe."""
        self.saw_an_empty_mask = False
        """Whether indexing by a mask has selected nothing."""

    def of(self, tensor: Tensor) -> Terms:
        """A tensor's terms. A constant that no recorded op has computed is taken for a mask."""
        version, terms = self._known.get(tensor, (None, None))
        if version == _torch.version(tensor):
            return terms
        if (terms is None or terms.is_plain) and not tensor.requires_grad:
            return self._keep(tensor, Terms.of_mask(tensor))
        return Terms(tensor.shape, tensor.device)

    def before(self, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Derivation | None:
        """Note the terms of a call's operands, for `after`. None for an op that is not followed."""
        if not is_followed(op.name) or "out" in kwargs or not args:
            return None
        tensors = [value for value in flattened((args, kwargs)) if isinstance(value, Tensor)]
        if not (tensors and all(map(is_dense, tensors))):
            return None
        edited = [args[0], _torch.base_of(args[0])] if op.in_place else []
        known = {id(tensor): self.of(tensor) for tensor in tensors + edited}
        for tensor in edited:
            known[id(tensor)].outlive_an_edit()
        return Derivation(op, args, kwargs, tensors, known)

    def after(
        self, op: Operation, args: Any, kwargs: dict[str, Any], derivation: Derivation | None, result: Any
    ) -> None:
        """Keep the terms of a call's results. `derivation` is what `before` has returned."""
        result = args[0] if op.in_place and args else result
        outputs = result if isinstance(result, tuple | list) else [result]
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                return
            if derivation is not None and is_dense(output):
                terms = self._keep(output, derivation.terms_of(output, None if output is result else index))
                if op.in_place and (base := _torch.base_of(output)) is not output:
                    self._keep(base, with_a_part_replaced(base, derivation.known[id(base)], output, terms))
                if op.name in ("getitem", "masked_select") and not output.numel():
                    self.saw_an_empty_mask |= any(tensor.dtype is torch.bool for tensor in derivation.tensors)
            elif not output.requires_grad and is_dense(output) and self._is_computed(op, args, kwargs, output):
                self._keep(output, Terms(output.shape, output.device))

    def _keep(self, tensor: Tensor, terms: Terms) -> Terms:
        self._known[tensor] = _torch.version(tensor), terms
        return terms

    def _is_computed(self, op: Operation, args: Any, kwargs: dict[str, Any], output: Tensor) -> bool:
        """Whether the result of an op that is not followed is a computed value, whose zeros remove no term.

        `sin(t)` may be all zeros and `exp(t)` may underflow, but neither is a mask. A resized mask still is.
        """
        if not output.is_floating_point() or op.name.endswith("_like") or op.name.startswith("new_"):
            return False
        floats = [value for value in flattened((args, kwargs)) if is_dense(value) and value.is_floating_point()]
        if floats and _is_curved(op.name):
            return True
        return any(isinstance(tensor, nn.Parameter) or not self.of(tensor).is_plain for tensor in floats)


@cache
def _is_curved(name: str) -> bool:
    """Whether this op's result is no mask, even if its operand is one."""
    return name in _CURVED or (is_pointwise(name) and name not in _MASK_ALGEBRA)
