"""Prove from the source that a selection's own condition can guard an earlier op.

That needs three things. The op's result goes nowhere but into one branch of the selection. It gets there through
elementwise ops, so that the condition broadcasts against it as it does at the selection. And the condition has the
same value at the op as at the selection, and no side effects.
"""

from __future__ import annotations

import ast
import itertools
from dataclasses import dataclass

from gradguard.report.fixes.calls import BINARY, BOUNDED, LINEAR, UNARY, Op, number_in, op_at
from gradguard.report.fixes.source import Source

_PURE = {
    *UNARY,
    *BINARY,
    *("isfinite", "isnan", "isinf", "isneginf", "isposinf", "eq", "ne", "lt", "le", "gt", "ge", "any", "all"),
    *("logical_and", "logical_or", "logical_not", "bool", "float", "to", "detach", "clamp", "where", "masked_fill"),
    *("unsqueeze", "squeeze", "view", "reshape", "expand", "expand_as", "sum", "mean", "norm", "finfo"),
    *("zeros_like", "ones_like", "full_like"),
}
_SELECTIONS = ("where", "masked_fill", "masked_select", "index_select", "gather", "nan_to_num", "nansum", "nanmean")
_PLAIN_SYNTAX = (
    *(ast.Name, ast.Constant, ast.Compare, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Slice, ast.Tuple, ast.keyword),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.cmpop),
)
_CONTROL_SYNTAX = (
    *(ast.NamedExpr, ast.IfExp, ast.BoolOp, ast.Lambda, ast.Yield, ast.YieldFrom, ast.Await),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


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
        found = _selections_reached(source, op.node, True)
    except _Unproven:
        return None
    if len({(each.selection, each.keeps) for each in found}) != 1:
        return None
    mask = found[0]
    condition = _condition_at(source, op, mask)
    if condition is None or _selected_again(source, mask.selection):
        return None
    return Mask(mask.selection, condition, mask.keeps, all(each.any_value_will_do for each in found))


def _selections_reached(source: Source, node: ast.AST, harmless: bool) -> list[Mask]:
    parent = source.parents[node]
    if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.USub):
        return _selections_reached(source, parent, harmless)
    if isinstance(parent, ast.Assign):
        return [mask for use in _uses(source, parent) for mask in _selections_reached(source, use, harmless)]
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
    return _selections_reached(source, user.node, harmless)


def _selected_again(source: Source, selection: ast.AST) -> bool:
    """In `where(a, f(x), 0)[b]`, `b` may discard bad elements that `a` keeps, so `a` alone would not do."""
    scope, start = source.function_of(selection) or source.tree, source.span(selection).start
    carriers, names = [selection], set[str]()
    for carrier in carriers:
        statement = source.statement_of(carrier)
        for node in itertools.takewhile(lambda each: not isinstance(each, ast.stmt), source.ancestors(carrier)):
            if isinstance(node, ast.Subscript) and _may_be_a_mask(node.slice):
                return True
            if (op := op_at(source, node)) and op.name in _SELECTIONS:
                return True
        written = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
        for name in {each.id for each in written if isinstance(each.ctx, ast.Store)} - names:
            names.add(name)
            carriers += [each for each in _mentions(scope, name) if source.span(each).start > start]
    return False


def _may_be_a_mask(index: ast.expr) -> bool:
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return not all(isinstance(each, ast.Slice | ast.Constant) or number_in(each) is not None for each in parts)


def _uses(source: Source, assignment: ast.Assign) -> list[ast.Name]:
    """Every read of the assigned value, provided that all are in the assignment's own block."""
    function, target = source.function_of(assignment), assignment.targets[0]
    if function is None or len(assignment.targets) != 1 or not isinstance(target, ast.Name):
        raise _Unproven
    mentions = _mentions(function, target.id)
    shared = any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(function))
    if shared or any(source.function_of(each) is not function for each in mentions):
        raise _Unproven
    uses: list[ast.Name] = []
    is_straight = True  # a `break` could carry the value past the next assignment
    for statement in _statements_from(source, assignment)[1:]:
        here = _mentions(statement, target.id)
        if here and not isinstance(statement, ast.Assign | ast.Return):
            raise _Unproven
        uses += [each for each in here if isinstance(each.ctx, ast.Load)]
        is_straight &= isinstance(statement, ast.Assign)
        if is_straight and isinstance(statement, ast.Assign) and any(each in statement.targets for each in here):
            return uses
    if any(isinstance(each.ctx, ast.Load) and each not in uses for each in mentions):
        raise _Unproven
    return uses


def _condition_at(source: Source, op: Op, mask: Mask) -> ast.expr | None:
    """An expression that gives the selection's condition when evaluated at the op."""
    block, last = _statements_from(source, source.statement_of(op.node)), source.statement_of(mask.selection)
    if last not in block:
        return None
    statements, condition = block[: block.index(last) + 1], mask.condition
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
    is_stable = not any(_mentions(condition, name) for name in assigned)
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


def _statements_from(source: Source, statement: ast.stmt) -> list[ast.stmt]:
    blocks = (value for _, value in ast.iter_fields(source.parents[statement]) if isinstance(value, list))
    return next(block[block.index(statement) :] for block in blocks if statement in block)


def _mentions(tree: ast.AST, name: str) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]
