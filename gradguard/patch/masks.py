"""Prove from the source that a selection's own condition can guard an earlier op.

That needs three things. The op's result goes nowhere but into one branch of the selection. It gets there through
elementwise ops, so that the condition broadcasts against it as it does at the selection. And the condition has the
same value at the op as at the selection, and no side effects.
"""

from __future__ import annotations

import ast
import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from gradguard.patch.calls import BINARY, BOUNDED, LINEAR, UNARY, Op, op_at
from gradguard.patch.reselection import Reselections
from gradguard.patch.source import Source

_PURE = {
    *UNARY,
    *BINARY,
    *("isfinite", "isnan", "isinf", "isneginf", "isposinf", "eq", "ne", "lt", "le", "gt", "ge", "any", "all"),
    *("logical_and", "logical_or", "logical_not", "bool", "float", "to", "detach", "clamp", "where", "masked_fill"),
    *("unsqueeze", "squeeze", "view", "reshape", "expand", "expand_as", "sum", "mean", "norm", "finfo"),
    *("zeros_like", "ones_like", "full_like"),
}
_PLAIN_SYNTAX = (
    *(ast.Name, ast.Constant, ast.Compare, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Slice, ast.Tuple, ast.keyword),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.cmpop),
)
_CONTROL_SYNTAX = (
    *(ast.NamedExpr, ast.IfExp, ast.BoolOp, ast.Lambda, ast.Yield, ast.YieldFrom, ast.Await),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
# Each op is followed by itself, so without these a long function would take quadratic time.
_MAX_OPS_BETWEEN, _MAX_STATEMENTS_BETWEEN = 100, 30


@dataclass(frozen=True)
class Mask:
    selection: ast.AST
    condition: ast.expr
    keeps: bool
    """Whether the result is used where the condition is true."""
    any_value_will_do: bool
    """Whether every op on the way has a finite slope, whichever finite value it is given."""


class _Unproven(Exception):
    pass


def mask_for(source: Source, op: Op) -> Mask | None:
    try:
        found = _selections_reached(source, op.node, True, itertools.count())
    except _Unproven:
        return None
    if len({(each.selection, each.keeps) for each in found}) != 1:
        return None
    mask = found[0]
    condition = _condition_at(source, op, mask)
    if condition is None or source.analysed(Reselections, mask.selection).may_select(mask.selection):
        return None
    return Mask(mask.selection, condition, mask.keeps, all(each.any_value_will_do for each in found))


def _selections_reached(source: Source, node: ast.AST, harmless: bool, visits: Iterator[int]) -> list[Mask]:
    parent = source.parents[node]
    if next(visits) > _MAX_OPS_BETWEEN:
        raise _Unproven
    if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.USub):
        return _selections_reached(source, parent, harmless, visits)
    if isinstance(parent, ast.Assign):
        return [mask for use in _uses(source, parent) for mask in _selections_reached(source, use, harmless, visits)]
    user = op_at(source, source.parents[parent] if isinstance(parent, ast.Attribute) else parent)
    if user is None or user.in_place or user.keywords or node not in user.operands:
        raise _Unproven
    position = user.operands.index(node)
    if user.name in ("where", "masked_fill") and len(user.operands) == 3:
        condition = 0 if (user.name, user.form) == ("where", "function") else 1
        if position == condition or (user.name, position) == ("masked_fill", 2):
            raise _Unproven
        return [Mask(user.node, user.operands[condition], user.name == "where" and position != 2, harmless)]
    if not user.is_elementwise:
        raise _Unproven
    harmless &= user.name in LINEAR | BOUNDED or (user.name, position) == ("div", 0)
    return _selections_reached(source, user.node, harmless, visits)


def _uses(source: Source, assignment: ast.Assign) -> Iterator[ast.Name]:
    """Every read of the assigned value, provided that all are in the assignment's own block."""
    scope, target = source.scope_of(assignment), assignment.targets[0]
    if source.function_of(assignment) is None or len(assignment.targets) != 1 or not isinstance(target, ast.Name):
        raise _Unproven
    if scope.has_outer_variables or target.id in scope.in_inner_functions:
        raise _Unproven
    (block, first), mentions = source.blocks[assignment], scope.mentions[target.id]
    start, stop = (
        bisect.bisect_left(mentions, source.span(statement).end, key=lambda each: source.span(each).start)
        for statement in (assignment, block[-1])
    )
    for statement, group in itertools.groupby(map(mentions.__getitem__, range(start, stop)), source.statement_of):
        (own_block, index), here = source.blocks[statement], list(group)
        if own_block is not block or not isinstance(statement, ast.Assign | ast.Return):
            raise _Unproven
        yield from (each for each in here if isinstance(each.ctx, ast.Load))
        is_overwritten = isinstance(statement, ast.Assign) and any(each in statement.targets for each in here)
        # A `break` could carry the value past that assignment.
        if is_overwritten and all(isinstance(block[between], ast.Assign) for between in range(first, index)):
            return
    if any(isinstance(each.ctx, ast.Load) and not start <= at < stop for at, each in enumerate(mentions)):
        raise _Unproven


def _condition_at(source: Source, op: Op, mask: Mask) -> ast.expr | None:
    """An expression that gives the selection's condition when evaluated at the op."""
    last = source.statement_of(mask.selection)
    (block, start), (last_block, stop) = source.blocks[source.statement_of(op.node)], source.blocks[last]
    if last_block is not block or not 0 <= stop - start <= _MAX_STATEMENTS_BETWEEN:
        return None
    statements, condition = block[start : stop + 1], mask.condition
    assigned: dict[str, list[ast.expr]] = {}
    for statement in statements[:-1]:
        if not isinstance(statement, ast.Assign) or not all(isinstance(each, ast.Name) for each in statement.targets):
            return None
        for target in statement.targets:
            assigned.setdefault(ast.unparse(target), []).append(statement.value)
    if not isinstance(last, ast.Assign | ast.Return):
        return None
    if any(_may_change_a_condition(source, node) for node in _run_between(source, op, mask.selection, statements)):
        return None
    if isinstance(condition, ast.Name) and len(assigned.get(condition.id, ())) == 1:
        condition = assigned[condition.id][0]
    is_stable = not any(isinstance(node, ast.Name) and node.id in assigned for node in ast.walk(condition))
    return condition if is_stable and _is_pure(source, condition) else None


def _run_between(source: Source, op: Op, selection: ast.AST, statements: list[ast.stmt]) -> set[ast.AST]:
    """All code that may run between the two evaluations of the condition."""
    if len(statements) == 1:
        call = op_at(source, selection)
        condition_comes_first = call is not None and (call.name, call.form) == ("where", "function")
        return {*ast.walk(selection)} - {*(ast.walk(op.node) if condition_comes_first else ())}
    enclosing_calls = {node for node in source.ancestors(selection) if isinstance(node, ast.Call)}
    nodes = (node for statement in statements for node in ast.walk(statement) if node not in enclosing_calls)
    end = source.span(selection).end
    return {node for node in nodes if isinstance(node, ast.expr) and source.span(node).start < end}


def _may_change_a_condition(source: Source, node: ast.AST) -> bool:
    """An unknown call may edit tensors in place. The others bind names, or change what runs when."""
    return not _is_pure_call(source, node) if isinstance(node, ast.Call) else isinstance(node, _CONTROL_SYNTAX)


def _is_pure(source: Source, expression: ast.expr) -> bool:
    for node in ast.walk(expression):
        if isinstance(node, ast.Call):
            known = _is_pure_call(source, node)
        elif isinstance(node, ast.Attribute):  # a property can draw a new mask on each read
            is_called = getattr(source.parents[node], "func", None) is node
            known = is_called or bool(source.import_path(node) or source.assigned_to_self(node))
        else:
            known = isinstance(node, _PLAIN_SYNTAX)
        if not known:
            return False
    return True


def _is_pure_call(source: Source, node: ast.Call) -> bool:
    op = op_at(source, node)
    if op is None or op.in_place or op.name not in _PURE:
        return False
    return not any(keyword.arg in ("out", "inplace") for keyword in op.keywords)
