"""Watch products of a non-finite value and a 0/1 mask.

Where the mask is 1 the row is bad. Where it is 0 the product is NaN all the same, but an exact rule can keep the row.
So a step that is not traced must look at those products before it drops a row.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

from torch import Tensor

from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Invocation
from gradguard.rules.samples.fewer_rows import OnFewerRows
from gradguard.tensors import is_dense, is_zero_one

_PRODUCTS = frozenset({"mul", "rmul", "multiply"})


class Products(Enum):
    """Keys of the report's notes."""

    SITES = auto()
    """The sites of such products."""
    LET_A_NAN_THROUGH = auto()
    """Present if one of them gave NaN where its mask is 0."""


class MaskWatch(OnFewerRows):
    """Notes such products, under the keys of `Products`."""

    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        if call.site.op.rstrip("_") not in _PRODUCTS or not invocation.bad_inputs or not is_dense(result):
            return
        notes = self.run.report.notes
        for mask in filter(_is_a_mask, invocation.args):
            notes.setdefault(Products.SITES, set()).add(call.site)
            if (result.isnan() & (mask == 0)).any():
                notes[Products.LET_A_NAN_THROUGH] = True


def _is_a_mask(factor: Tensor) -> bool:
    return is_dense(factor) and not factor.requires_grad and is_zero_one(factor)
