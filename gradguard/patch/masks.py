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
    """The selection that an op's result goes into, and that selection's condition."""

    selection: ast.AST
    condition: ast.expr
    keeps: bool
    """Whether the result is used where the condition is true."""
    any_value_will_do: bool
    """Whether every op on the way has a finite slope, whichever finite value it is given."""


class _Unproven(Exception):
    """The result may go somewhere else than into a selection."""


def mask_for(source: Source, op: Op) -> Mask | None:
    """The mask that can guard this op, with its condition as it must be written there; None without a proof."""
    try:
        found = _selections_reached(source, op.node, harmless=True, visits=itertools.count())
    except _Unproven:
        return None
    if len({(mask.selection, mask.keeps) for mask in found}) != 1:
        return None
    first = found[0]
    condition = _condition_at(source, op, first)
    if condition is None or source.analysed(Reselections, first.selection).may_select(first.selection):
        return None
    return Mask(first.selection, condition, first.keeps, all(mask.any_value_will_do for mask in found))


def _selections_reached(source: Source, node: ast.AST, harmless: bool, visits: Iterator[int]) -> list[Mask]:
    """Follow a value forwards, and give a mask for each path. Raises `_Unproven` unless all end in a selection.

    `harmless` is `Mask.any_value_will_do` for the path so far.
    """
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
        return [_mask_of(user, position, harmless)]
    if not user.is_elementwise:
        raise _Unproven
    harmless &= user.name in LINEAR | BOUNDED or (user.name, position) == ("div", 0)
    return _selections_reached(source, user.node, harmless, visits)


def _mask_of(selection: Op, position: int, harmless: bool) -> Mask:
    """The mask that a `where` or a `masked_fill` puts on its operand at this position."""
    condition_position = 0 if (selection.name, selection.form) == ("where", "function") else 1
    is_the_fill_value = (selection.name, position) == ("masked_fill", 2)
    if position == condition_position or is_the_fill_value:
        raise _Unproven
    keeps = selection.name == "where" and position != 2
    return Mask(selection.node, selection.operands[condition_position], keeps, harmless)


def _uses(source: Source, assignment: ast.Assign) -> Iterator[ast.Name]:
    """Every read of the assigned value, provided that all are in the assignment's own block."""
    scope = source.scope_of(assignment)
    target = assignment.targets[0]
    if source.function_of(assignment) is None or len(assignment.targets) != 1 or not isinstance(target, ast.Name):
        raise _Unproven
    if scope.has_outer_variables or target.id in scope.in_inner_functions:
        raise _Unproven
    block, first = source.blocks[assignment]
    mentions = scope.mentions[target.id]

    def mentions_up_to(statement: ast.stmt) -> int:
        return bisect.bisect_left(mentions, source.span(statement).end, key=lambda name: source.span(name).start)

    in_rest_of_block = range(mentions_up_to(assignment), mentions_up_to(block[-1]))
    later = (mentions[index] for index in in_rest_of_block)  # a slice would copy more than is read
    for statement, group in itertools.groupby(later, source.statement_of):
        own_block, position = source.blocks[statement]
        here = list(group)
        if own_block is not block or not isinstance(statement, ast.Assign | ast.Return):
            raise _Unproven
        yield from (name for name in here if isinstance(name.ctx, ast.Load))
        is_overwritten = isinstance(statement, ast.Assign) and any(name in statement.targets for name in here)
        # A `break` could carry the value past that assignment.
        if is_overwritten and all(isinstance(block[between], ast.Assign) for between in range(first, position)):
            return
    # The value outlives its block, so a read anywhere else may see it.
    if any(isinstance(name.ctx, ast.Load) and index not in in_rest_of_block for index, name in enumerate(mentions)):
        raise _Unproven


def _condition_at(source: Source, op: Op, mask: Mask) -> ast.expr | None:
    """An expression that gives the selection's condition when evaluated at the op."""
    last = source.statement_of(mask.selection)
    block, start = source.blocks[source.statement_of(op.node)]
    last_block, stop = source.blocks[last]
    if last_block is not block or not 0 <= stop - start <= _MAX_STATEMENTS_BETWEEN:
        return None
    statements = block[start : stop + 1]
    assigned = _values_assigned_by(statements[:-1])
    if assigned is None or not isinstance(last, ast.Assign | ast.Return):
        return None
    if any(_may_change_a_condition(source, node) for node in _run_between(source, op, mask.selection, statements)):
        return None
    condition = mask.condition
    # A variable that is set on the way does not hold the condition yet, so its value is written out.
    if isinstance(condition, ast.Name) and len(assigned.get(condition.id, ())) == 1:
        condition = assigned[condition.id][0]
    is_stable = not any(isinstance(node, ast.Name) and node.id in assigned for node in ast.walk(condition))
    return condition if is_stable and _is_pure(source, condition) else None


def _values_assigned_by(statements: list[ast.stmt]) -> dict[str, list[ast.expr]] | None:
    """The values that each variable gets; None unless the statements only assign to variables."""
    assigned: dict[str, list[ast.expr]] = {}
    for statement in statements:
        if not isinstance(statement, ast.Assign):
            return None
        for target in statement.targets:
            if not isinstance(target, ast.Name):
                return None
            assigned.setdefault(target.id, []).append(statement.value)
    return assigned


def _run_between(source: Source, op: Op, selection: ast.AST, statements: list[ast.stmt]) -> set[ast.AST]:
    """All code that may run between the two evaluations of the condition."""
    if len(statements) == 1:
        call = op_at(source, selection)
        condition_comes_first = call is not None and (call.name, call.form) == ("where", "function")
        between = set(ast.walk(selection))
        if condition_comes_first:  # the op itself then runs after both
            between -= set(ast.walk(op.node))
        return between
    enclosing_calls = {node for node in source.ancestors(selection) if isinstance(node, ast.Call)}
    nodes = (node for statement in statements for node in ast.walk(statement) if node not in enclosing_calls)
    end = source.span(selection).end
    return {node for node in nodes if isinstance(node, ast.expr) and source.span(node).start < end}


def _may_change_a_condition(source: Source, node: ast.AST) -> bool:
    """Whether running this node may give a condition another value."""
    if isinstance(node, ast.Call):
        return not _is_pure_call(source, node)  # an unknown call may edit tensors in place
    return isinstance(node, _CONTROL_SYNTAX)  # these bind names, or change what runs when


def _is_pure(source: Source, expression: ast.expr) -> bool:
    """Whether the expression can be evaluated once more, with the same value and no side effects."""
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
