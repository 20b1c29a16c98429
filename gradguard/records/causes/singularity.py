"""An op met a point at which it, or its slope, is not finite."""

from __future__ import annotations

from gradguard.records.causes.cause import Cause, op_of, root_of
from gradguard.records.incident import Incident

_ADVICE_BY_OP = {
    ("sqrt", "rsqrt", "pow"): "keep the base positive, or rewrite the formula so that it takes no root",
    ("log", "log2", "log10", "log1p"): "keep the argument positive",
    ("div", "reciprocal"): "select the elements whose denominator is not zero, then divide",
    ("acos", "asin"): "use `atan2` of the sine and the cosine, or work with the cosine itself",
    ("softmax", "log_softmax"): "leave at least one entry of each row unmasked",
    ("linalg_svd", "svd", "linalg_eigh"): "the gradient needs distinct singular values: leave degenerate matrices out",
}


class Singularity(Cause):
    name = "singularity"
    label = "Singular point"
    meaning = "An op met a point at which it, or its slope, is infinite or undefined."

    def is_shown_by(self, incident: Incident) -> bool:
        return root_of(incident).fault == "singular"

    def lead(self, incident: Incident) -> str:
        return "a singular point"

    def advice(self, incident: Incident) -> str:
        root = root_of(incident)
        known = (advice for ops, advice in _ADVICE_BY_OP.items() if op_of(root) in ops)
        return next(known, f"keep the operands of `{root.op}` where it and its slope are finite")
