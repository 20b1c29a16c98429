"""Rewrite a mean so that it is 0 over nothing, as the rule Empty counts it."""

from __future__ import annotations

import ast

from gradguard.patch.calls import Op
from gradguard.patch.edits import Edit
from gradguard.patch.helpers import Helper
from gradguard.patch.source import NoFix, Source
from gradguard.patch.wrapping import through_helper
from gradguard.records.incident import Culprit, Incident

_OVER_A_COUNT = Helper(
    "_mean_or_zero",
    '''def {name}(total, count):
    """A total over its count. 0 / 0 is 0, with no gradient. Any other total over 0 is still infinite."""
    quotient = total / (count + (count == 0))
    if not {torch}.is_tensor(quotient):
        return total / count
    has_no_count = {torch}.as_tensor(count == 0, device=quotient.device)
    factor = {torch}.where(has_no_count, {torch}.where(quotient == 0, 0, {torch}.inf), 1)
    return quotient * factor.to(quotient.dtype)
''',
    saves_operands=True,
)

_OVER_ELEMENTS = Helper(
    "_zero_if_empty",
    '''def {name}(mean, values, *others, **options):
    """A mean that is 0 over no elements."""
    result = mean(values, *others, **options)
    return result if values.numel() else result.nan_to_num()
''',
)

_OVER_LABELS = Helper(
    "_zero_if_unlabelled",
    '''def {name}(loss, scores, labels, weight=None, **options):
    """A mean loss that is 0 if every label is ignored or has no weight."""
    if labels.is_floating_point():
        is_empty = not labels.numel()
    else:
        kept = labels[labels != options.get("ignore_index", -100)].long()
        is_empty = not (kept.numel() if weight is None else weight[kept].any())
    return scores[:0].sum() if is_empty else loss(scores, labels, weight, **options)
''',
)


def as_zero(source: Source, op: Op | None, culprit: Culprit, incident: Incident) -> list[Edit]:
    """The edits that pass the mean through a helper. Raises `NoFix` wherever a 0 might change another result."""
    if incident.fidelity != "convention":
        raise NoFix("the mean's value matters, so only you can say what it should be over nothing")
    helper = _helper_for(op) if op else None
    if op is None or helper is None:
        raise NoFix("no rewrite of this spelling of a mean is known to be right")
    function = source.function_of(op.node)
    if isinstance(function, ast.FunctionDef) and source.mention_counts[function.name] > 1:
        raise NoFix("the mean has several callers, and its value may matter to some")
    if not culprit.is_only_summed:
        raise NoFix("the line is not shown to give only means that are summed, so a 0 could change another")
    return through_helper(source, op, helper, pass_op=helper is not _OVER_A_COUNT)


def _helper_for(op: Op) -> Helper | None:
    """The helper for this spelling of a mean, if there is one."""
    options = {keyword.arg for keyword in op.keywords}
    if op.name == "div":
        return _OVER_A_COUNT if op.is_elementwise else None
    if op.name in ("cross_entropy", "nll_loss"):
        is_plain = op.form == "function" and len(op.operands) in (2, 3) and options <= {"weight", "ignore_index"}
        return _OVER_LABELS if is_plain else None
    is_loss = op.form == "function" and op.name.endswith("_loss") and "weight" not in options
    return _OVER_ELEMENTS if op.name == "mean" or is_loss else None
