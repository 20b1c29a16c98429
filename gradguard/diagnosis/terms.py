"""Which elements of a value have a live term: one that no selection and no zero weight has removed.

A zero value does not tell, since `sin(w * t)` is zero at `t = 0` too. So a value's ops are run again on ones and
zeros, and only when a mean has failed. Until then a formula holds masks and shapes, but no activations.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradguard import _torch

Formula = Callable[..., Tensor]


@dataclass(eq=False, slots=True)
class Terms:
    """How to find a value's live elements, and what kind of quantity it is.

    With neither a formula nor a mask, every element is live.
    """

    shape: torch.Size
    device: torch.device
    formula: Formula | None = None
    """From the operands' ones and zeros to this value's."""
    operands: tuple[Terms, ...] = ()
    mask: Tensor | None = None
    """A tensor that is live where it is not zero, as long as it has this version."""
    version: int = 0
    is_plain: bool = False
    """Made of masks and constant weights alone, so that its own zeros can be believed."""
    is_count: bool = False
    """Made of whole numbers or of sums, unlike a time or a length."""
    is_total: bool = False
    """A sum, perhaps scaled."""
    is_reduced: bool = False
    """A sum or a norm went into it."""
    is_inverse: bool = False
    """The reciprocal of what the other fields describe."""
    sums_labels: bool = False
    """A summed loss whose terms only `ignore_index` can remove."""
    identity: object = field(default_factory=object)
    """Shared with its casts and reshapes."""

    @staticmethod
    def of_mask(tensor: Tensor) -> Terms:
        """The terms of a tensor that is live wherever it is not zero."""
        mask = tensor.detach()
        terms = Terms(mask.shape, mask.device, mask=mask, version=_torch.version(mask), is_plain=True)
        terms.is_count = not tensor.is_floating_point()
        terms.identity = mask.untyped_storage()
        return terms

    def outlive_an_edit(self) -> None:
        """Take a copy of the mask. Call before its tensor is edited in place."""
        if self.mask is not None and _torch.version(self.mask) == self.version:
            with _torch.without_dispatch_modes():  # selective checkpointing counts the ops that it sees
                self.mask = self.mask != 0
                self.version = 0

    @property
    def is_opaque(self) -> bool:
        """Whether it has elements, and all of them count as live."""
        return self.formula is None and self.mask is None and 0 not in self.shape


def live_in(terms: Terms, divisor: Terms | None = None) -> Tensor:
    """The mask of its live elements. In a quotient, a zero factor may be one side of a limit, as in `w * t / t`.

    So the divisor itself removes no term, and unless it is a count, nor does a zero that is not a whole number.
    """
    known: dict[Terms, Tensor] = {}
    pending = [terms]
    while pending:  # a sum built in a loop can be deeper than Python's stack
        last = pending[-1]
        if missing := [operand for operand in last.operands if operand not in known]:
            pending += missing
            continue
        pending.pop()
        if last not in known:
            live_operands = [known[operand] for operand in last.operands]
            known[last] = _live(last, live_operands, divisor).expand(last.shape)
    return known[terms]


def _live(terms: Terms, operands: list[Tensor], divisor: Terms | None) -> Tensor:
    """One value's live elements, from those of its operands. In doubt, all are live."""
    everything = torch.ones((), dtype=torch.bool, device=terms.device)
    if divisor is not None and terms.identity is divisor.identity:
        return everything
    if terms.mask is not None:
        is_believed = divisor is None or divisor.is_count or terms.is_count
        return terms.mask != 0 if is_believed and _torch.version(terms.mask) == terms.version else everything
    if terms.formula is None:
        return everything
    try:
        result = terms.formula(*(operand.float() for operand in operands))
        return (result != 0).to(terms.device).expand(terms.shape)
    except (RuntimeError, TypeError, ValueError, IndexError):  # an op may refuse the stand-ins, which proves nothing
        return everything
