"""After a repair in a wider type: the formula around a culprit, in a form that needs no wider type."""

from __future__ import annotations

import ast

from gradguard.patch.calls import Op, op_at
from gradguard.patch.edits import TORCH, Edit
from gradguard.patch.identities import in_log_space
from gradguard.patch.source import Source, Span

_LONGEST_FORMULA = 4  # in ops from the culprit to the logarithm
_DETERMINANTS = ("torch.det", "torch.linalg.det")


def stable_form(source: Source, culprit: ast.AST) -> list[Edit]:
    """The edits for the logarithm that the culprit is or feeds. The first is the one to show.

    There are none unless the culprit itself is gone from the result.
    """
    node: ast.AST | None = culprit
    for _ in range(_LONGEST_FORMULA):
        if (op := op_at(source, node)) and op.name in ("log", "log1p"):
            edits = in_log_space(source, op) or _of_a_determinant(source, op)
            return edits if _removes(edits, source.span(culprit)) else []
        node = node and _reader_of(source, node)
    return []


def _reader_of(source: Source, node: ast.AST) -> ast.AST | None:
    """The op that takes this value, directly or through a variable that is used once."""
    parent = source.parents.get(node)
    if isinstance(parent, ast.Assign) and isinstance(name := parent.targets[0], ast.Name):
        uses = [mention for mention in source.scope_of(node).mentions[name.id] if mention is not name]
        parent = source.parents[uses[0]] if len(uses) == 1 else None
    return source.parents[parent] if isinstance(parent, ast.Attribute) else parent


def _of_a_determinant(source: Source, log: Op) -> list[Edit]:
    """Rewrite `log(det(a))` with `logdet`, and `log(abs(det(a)))` with `slogdet`."""
    if (log.name, len(log.operands), log.keywords, log.in_place) != ("log", 1, [], False):
        return []
    inner = op_at(source, log.operands[0])
    is_absolute = inner is not None and (inner.name, len(inner.operands), inner.in_place) == ("abs", 1, False)
    determinant = inner.operands[0] if inner and is_absolute else log.operands[0]
    matrix = _matrix_in(source, determinant)
    if matrix is None or "#" in source.text_of(log.node):
        return []
    start, end = (".linalg.slogdet(", ").logabsdet") if is_absolute else (".logdet(", ")")
    return [Edit(source.span(log.node), (TORCH, start, source.span(matrix), end))]


def _matrix_in(source: Source, node: ast.expr) -> ast.expr | None:
    """The operand, if this is a determinant."""
    if not isinstance(node, ast.Call) or node.keywords:
        return None
    if source.import_path(node.func) in _DETERMINANTS and len(node.args) == 1:
        return None if isinstance(node.args[0], ast.Starred) else node.args[0]
    op = op_at(source, node)
    return op.operands[0] if op and (op.name, op.form, len(op.operands)) == ("det", "method", 1) else None


def _removes(edits: list[Edit], culprit: Span) -> bool:
    """Whether an edit replaces the culprit, and none carries its text over."""

    def holds(span: Span) -> bool:
        return span.start <= culprit.start and culprit.end <= span.end

    kept = [part for edit in edits for part in edit.parts if isinstance(part, Span)]
    return any(holds(edit.span) for edit in edits) and not any(map(holds, kept))
