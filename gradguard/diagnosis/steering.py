"""Notice a choice that a non-finite value has made in place of the finite one that it stands for.

An error under a zero mask stands for 0, as does a mean over nothing, and `log(1 + exp(100))` for 100. An `argmin` or a
threshold that meets the NaN or infinity picks a branch by accident. The gradient of that branch is no repair.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from gradguard.diagnosis.invocation import BadValue, Invocation, is_pointwise
from gradguard.diagnosis.operations import family
from gradguard.diagnosis.trace import Trace
from gradguard.incident import Site
from gradguard.ops import all_finite
from gradguard.tensors import flattened, is_dense

_RANKINGS = family("sort topk kthvalue median quantile")
_ORDERINGS = _RANKINGS | family("""lt le gt ge less greater less_equal greater_equal argmin argmax argsort min max amin
    amax minimum maximum clamp clip clamp_min clamp_max sign sgn bucketize""")
_SHRINKING = family("log log1p log2 log10 sqrt logsumexp")
"""After these, what overflowed is no longer beyond every bound."""
_READS = family("bool int index is_nonzero")


class Steering:
    """Of one traced pass. A choice that only feeds a metric steers nothing."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._stand_ins: WeakSet[UntypedStorage] = WeakSet()
        self._chosen: WeakKeyDictionary[UntypedStorage, Site] = WeakKeyDictionary()
        self.site: Site | None = None
        """The first such choice that a gradient, or a branch in Python, depends on."""

    @property
    def follows_a_choice(self) -> bool:
        return bool(self._chosen)

    def distrust(self, tensors: list[Tensor]) -> None:
        """Take the non-finite values in these for stand-ins, as those of an inner backward pass are."""
        self._stand_ins.update(each.untyped_storage() for each in tensors if not all_finite(each))

    def see(self, invocation: Invocation, result: Any) -> None:
        if self.site is not None or not (invocation.bad_inputs or self._chosen):
            return
        op = invocation.site.op.rstrip("_")
        outputs = [
            each for each in flattened(result if invocation.target is None else invocation.target) if is_dense(each)
        ]
        operands = (each for each in flattened((invocation.args, invocation.kwargs)) if is_dense(each))
        if choice := next(filter(None, (self._chosen.get(each.untyped_storage()) for each in operands)), None):
            if op in _READS and not outputs:
                self.site = choice
            self._follow(choice, outputs)
        stand_ins = [each for each in invocation.bad_inputs if self._stands_in(each)]
        if stand_ins and op in _ORDERINGS:
            self._follow(invocation.site, [each for each in outputs if _hides(op, stand_ins, each)])
        if stand_ins or (
            op in _SHRINKING and any(self._trace.overflowed(each.tensor) for each in invocation.bad_inputs)
        ):
            self.distrust([each for each in outputs if each.is_floating_point()])

    def _follow(self, choice: Site, outputs: list[Tensor]) -> None:
        for each in outputs:
            self._chosen.setdefault(each.untyped_storage(), choice)
            if each.requires_grad:
                self.site = self.site or choice

    def _stands_in(self, bad: BadValue) -> bool:
        if bad.tensor.untyped_storage() in self._stand_ins:
            return True
        return bad.has_nan and self._trace.lost_a_number(bad.tensor)


def _hides(op: str, stand_ins: list[BadValue], output: Tensor) -> bool:
    """Whether a result depends on them and does not show it. One that is NaN itself is left to the rules."""
    if not output.is_floating_point() or op in _RANKINGS:
        return True
    if not is_pointwise(op) or any(each.tensor.dim() > output.dim() for each in stand_ins):
        return all_finite(output)
    with torch.no_grad():
        return any((~each.tensor.isfinite() & output.isfinite()).any() for each in stand_ins)
