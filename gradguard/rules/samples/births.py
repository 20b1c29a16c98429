"""Find all the rows in which each op makes a non-finite value. A culprit has only the first few, and of one call."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradguard.diagnosis.evidence import rows_of
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Invocation
from gradguard.rules.samples.masks import MaskWatch
from gradguard.state.rows import length_of
from gradguard.tensors import non_finite

Born = dict[int, set[int]]
"""Of one site: indices in the first dimension, by that dimension's length."""


class Births(MaskWatch):
    """The hooks of a traced pass. They leave each site's `Born` in the report's notes, under this class."""

    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        if self.run.interceptor.recomputing:
            return
        super().after_call(call, invocation, result)
        if "partial" in call.accepted:
            for output in invocation.outputs(result):
                self._note_new_rows(call, invocation, output)

    def _note_new_rows(self, call: Call, invocation: Invocation, output: Tensor) -> None:
        """Note the output's non-finite rows, but for those in which an operand already had a NaN."""
        length = length_of(output)
        if not length or (mask := non_finite(output)) is None:
            return
        with_nans = [operand.tensor for operand in invocation.bad_inputs if operand.has_nan]
        if any(length_of(operand) != length for operand in with_nans):  # its NaN may have reached any row
            return
        rows = set(rows_of(mask)).difference(*(rows_of(operand.isnan()) for operand in with_nans))
        births = self.run.report.notes.setdefault(Births, {})
        births.setdefault(call.site, {}).setdefault(length, set()).update(rows)


def in_rows(born: Born, count: int) -> set[int]:
    """The rows of a batch of `count` that these indices belong to.

    A first dimension that is a multiple of the batch's is taken to be the batch's, flattened with the next.
    """
    return {index * count // length for length, indices in born.items() if length % count == 0 for index in indices}
