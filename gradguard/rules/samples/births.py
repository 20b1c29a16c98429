"""The rows in which each op makes a non-finite value. A culprit has only the first few, and of one call."""

from __future__ import annotations

from typing import Any

from gradguard.diagnosis.evidence import rows_of
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Invocation
from gradguard.rules.samples.masks import MaskWatch
from gradguard.state.rows import length_of
from gradguard.tensors import non_finite

Born = dict[int, set[int]]
"""Of one site: indices in the first dimension, by that dimension's length."""


class Births(MaskWatch):
    """Leaves each site's `Born` in the findings' notes, under this class."""

    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        if self.run.interceptor.recomputing:
            return
        super().after_call(call, invocation, result)
        for output in invocation.outputs(result) if "partial" in call.accepted else ():
            if (length := length_of(output)) and (mask := non_finite(output)) is not None:
                operands = [each.tensor for each in invocation.bad_inputs if each.has_nan]
                if all(length_of(each) == length for each in operands):
                    rows = set(rows_of(mask)).difference(*(rows_of(each.isnan()) for each in operands))
                    births = self.run.report.notes.setdefault(Births, {})
                    births.setdefault(call.site, {}).setdefault(length, set()).update(rows)


def in_rows(born: Born, count: int) -> set[int]:
    """A first dimension that is a multiple of the batch's is taken to be the batch's, flattened with the next."""
    return {index * count // length for length, indices in born.items() if length % count == 0 for index in indices}
