"""A value overflowed or underflowed its type."""

from __future__ import annotations

from gradguard.records.causes.cause import Cause, op_of, root_of
from gradguard.records.incident import OPTIMIZER_STATE, Incident

_LOG_FORMS = "`log_softmax`, `logsigmoid`, `logsumexp` and `softplus`"
_EXPONENTIALS = ("exp", "exp2", "expm1")


class OutOfRange(Cause):
    name = "range"
    label = "Out of range"
    meaning = "A value was too large or too small for its floating-point type."

    def is_shown_by(self, incident: Incident) -> bool:
        if not incident.culprits:
            return incident.symptoms == (OPTIMIZER_STATE,)
        return (incident.underflow or root_of(incident)).fault in ("overflow", "underflow")

    def lead(self, incident: Incident) -> str:
        if incident.symptoms == (OPTIMIZER_STATE,):
            return "an overflow"
        narrow = incident.underflow or root_of(incident)
        if incident.underflow or narrow.dtype:
            return f"an {narrow.fault} in {narrow.dtype}"
        return "a value out of its type's range"

    def advice(self, incident: Incident) -> str:
        if not incident.culprits:
            return "clip the gradients: the square of a huge one overflowed the optimizer's state"
        root = root_of(incident)
        narrow = incident.underflow or root
        # bfloat16 has the range of float32.
        wider = f", or compute `{narrow.op}` in float32" if narrow.dtype == "float16" else ""
        if incident.underflow:
            return f"`{narrow.op}` underflowed before `{root.op}`: stay in log space, as {_LOG_FORMS} do{wider}"
        if op_of(root) in _EXPONENTIALS:
            return f"bound the exponent of `{root.op}`, or stay in log space, as {_LOG_FORMS} do{wider}"
        return f"scale the operands of `{root.op}` so that its result and its slope fit their type{wider}"
