"""Formulas for which torch has a function with the same value and a gradient that does not fail."""

from __future__ import annotations

import ast
import itertools

from gradguard.patch import helpers
from gradguard.patch.calls import Op, number_in, op_at
from gradguard.patch.edits import TORCH, Edit, Local, Part
from gradguard.patch.source import Source

_LONGEST_FORMULA = 6  # in tree levels from `exp` up to `log`


def as_norm(source: Source, op: Op) -> list[Edit]:
    """Rewrite `sqrt(sum(x * x))` as `vector_norm`, whose gradient at zero is zero."""
    is_root = _is(op, "sqrt", 1) or (_is(op, "pow", 2) and number_in(op.operands[1]) == 0.5)
    total = op_at(source, op.operands[0]) if is_root else None
    if total is None or total.name != "sum":
        return []
    options = _dimensions(source, total)
    if options is None:
        return []
    square = op_at(source, total.operands[0])
    if square is None or not _is_square(square) or "#" in source.text_of(op.node):
        return []
    norm = _for_any_type(source, helpers.VECTOR_NORM, "linalg.vector_norm")
    return [Edit(source.span(op.node), (*norm, source.span(square.operands[0]), *options, ")"))]


def in_log_space(source: Source, op: Op) -> list[Edit]:
    """Rewrite the log of a softmax, a sigmoid, `1 + exp` or a sum of `exp`, whose inner value over- or underflows.

    `op` is the logarithm, or the `exp` within it.
    """
    log = _log_at_or_around(source, op)
    if log is None:
        return []
    assignment = _only_assignment(source, log.operands[0])
    inner = assignment.value if assignment else log.operands[0]
    parts, exponential = _logarithm_of(source, op_at(source, inner), log.name)
    if not parts or op.node not in (log.node, exponential):
        return []
    if "#" in source.text_of(log.node) + source.text_of(inner):  # a comment would be lost
        return []
    if assignment is None:
        return [Edit(source.span(log.node), tuple(parts))]
    # The variable now holds the logarithm, so it gets another name.
    name = Local(f"log_{ast.unparse(log.operands[0])}", source.span(assignment))
    return [
        Edit(source.span(inner), tuple(parts)),
        Edit(source.span(assignment.targets[0]), (name,)),
        Edit(source.span(log.node), (name,)),
    ]


def all_in_log_space(source: Source, node: ast.AST) -> list[list[Edit]]:
    """The edits for each such formula in the function around this node."""
    ops = (op_at(source, inner) for inner in source.scope_of(node).nodes if source.function_of(node))
    logs = (op for op in ops if op and op.name in ("log", "log1p"))
    return [edits for log in logs if (edits := in_log_space(source, log))]


def _log_at_or_around(source: Source, op: Op) -> Op | None:
    """The op itself if it is a logarithm, or for an `exp` the nearest logarithm around it."""
    nodes: list[ast.AST] = [op.node]
    if op.name == "exp":
        nodes += itertools.islice(source.ancestors(op.node), _LONGEST_FORMULA)
    candidates = (op_at(source, node) for node in nodes)
    return next((log for log in candidates if _is(log, "log", 1) or _is(log, "log1p", 1)), None)


def _logarithm_of(source: Source, inner: Op | None, log: str) -> tuple[list[Part], ast.AST | None]:
    """The stable call for the `log` or `log1p` of `inner`, and the `exp` that it absorbs. No parts if there is none."""
    if inner is None or inner.in_place or not inner.operands:
        return [], None
    if log == "log1p":
        return _softplus_for(source, inner)
    first = inner.operands[0]
    options = _dimensions(source, inner)
    if inner.name == "softmax" and options:
        return [TORCH, ".log_softmax(", source.span(first), *options, ")"], None
    if _is(inner, "sigmoid", 1):
        log_sigmoid = _for_any_type(source, helpers.LOG_SIGMOID, "nn.functional.logsigmoid")
        return [*log_sigmoid, source.span(first), ")"], None
    if inner.name == "sum" and options:
        terms = op_at(source, first)
        if terms and _is(terms, "exp", 1):
            return [TORCH, ".logsumexp(", source.span(terms.operands[0]), *options, ")"], terms.node
    if _is(inner, "add", 2):
        numbers = [number_in(operand) for operand in inner.operands]
        if 1 in numbers:
            other_term = inner.operands[1 - numbers.index(1)]
            return _softplus_for(source, op_at(source, other_term))
    return [], None


def _softplus_for(source: Source, term: Op | None) -> tuple[list[Part], ast.AST | None]:
    """The stable call for `log(1 + term)`, and the term's node, if that is an `exp`."""
    if term is None or not _is(term, "exp", 1):
        return [], None
    softplus = _for_any_type(source, helpers.SOFTPLUS, "nn.functional.softplus")
    return [*softplus, source.span(term.operands[0]), ")"], term.node


def _for_any_type(source: Source, helper: helpers.Helper, function: str) -> list[Part]:
    """The start of a call. torch's function takes real floats only, and another caller may pass something else.

    An installed package is never patched, so its suggestion names the function itself.
    """
    return [helper, "("] if source.is_the_users_own else [TORCH, f".{function}("]


def _dimensions(source: Source, op: Op) -> list[Part] | None:
    """A reduction's `dim` and `keepdim` as keyword arguments; None if it has any other."""
    given = {"dim": op.operands[1]} if len(op.operands) > 1 else {}
    given |= {str(keyword.arg): keyword.value for keyword in op.keywords}
    if not 0 < len(op.operands) <= 2 or not given.keys() <= {"dim", "keepdim"}:
        return None
    return [part for name, value in given.items() for part in (f", {name}=", source.span(value))]


def _only_assignment(source: Source, use: ast.expr) -> ast.Assign | None:
    """The assignment of a local variable that is written once and read only here."""
    function = source.function_of(use)
    if not isinstance(use, ast.Name) or function is None:
        return None
    scope = source.scope_of(use)
    others = [node for node in scope.mentions[use.id] if node is not use]
    bindings = [node for node, _ in source.bindings.get(use.id, ()) if function in source.ancestors(node)]
    if len(others) != 1 or bindings != others or scope.has_outer_variables:
        return None
    statement = source.parents[others[0]]
    is_plain = isinstance(statement, ast.Assign) and statement.targets == others
    return statement if is_plain and source.function_of(statement) is function else None  # type: ignore[return-value]


def _is(op: Op | None, name: str, operands: int) -> bool:
    """Whether this is the named op with so many operands, with no keywords and not in place."""
    return op is not None and (op.name, len(op.operands), op.keywords, op.in_place) == (name, operands, [], False)


def _is_square(op: Op) -> bool:
    if _is(op, "mul", 2):
        return isinstance(op.operands[0], ast.Name) and ast.dump(op.operands[0]) == ast.dump(op.operands[1])
    return _is(op, "square", 1) or (_is(op, "pow", 2) and number_in(op.operands[1]) == 2)
