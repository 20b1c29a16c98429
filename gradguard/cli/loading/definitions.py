"""Cut a script down to the top-level statements that some of its names need. Its training is not among them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Set
from symtable import SymbolTable, symtable

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SETTING = re.compile(r"(sys\.path|os\.environ|torch\.backends)\b|torch\.set_")
"""How a statement begins that later imports or the model's arithmetic may depend on."""


def cut_down(tree: ast.Module, wanted: Iterable[str], given: Set[str]) -> ast.Module:
    """Keeps imports, settings and classes, and each statement that binds or changes a name which those kept read.

    A class is kept because a saved batch may be of it. What its methods read is kept only if the class is needed.
    The names that are `given` need no statement.
    """
    imported = {name for each in ast.walk(tree) if _is_an_import(each) for name in _names_bound_by(each)}
    writes = {each: {*_names_bound_by(each), *(_names_changed_by(each) - imported)} for each in tree.body}
    kept: set[ast.stmt] = set()
    needed = {*wanted}
    for statement in tree.body:
        if _is_an_import(statement) or _SETTING.match(ast.unparse(statement)):
            kept.add(statement)
            needed |= _names_read_by(statement, when_called=False)
        elif isinstance(statement, ast.ClassDef):
            needed |= _names_read_by(statement, when_called=False)
    while new := [each for each in tree.body if each not in kept and (writes[each] & needed) - given]:
        kept.update(new)
        needed.update(name for each in new if not _is_a_main_guard(each) for name in _names_read_by(each, True))
    return ast.Module([each for each in tree.body if each in kept or isinstance(each, ast.ClassDef)], [])


def _is_an_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _is_a_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test) and not statement.orelse


def _table_of(node: ast.AST) -> SymbolTable:
    return symtable(ast.unparse(node), "<statement>", "exec")


def _names_bound_by(node: ast.AST) -> set[str]:
    return {each.get_name() for each in _table_of(node).get_symbols() if each.is_assigned() or each.is_imported()}


def _names_read_by(statement: ast.stmt, when_called: bool) -> set[str]:
    """The global ones. `when_called` adds those in the bodies of its functions."""
    found, pending = set(), [_table_of(statement)]
    while pending:
        table = pending.pop()
        found |= {each.get_name() for each in table.get_symbols() if each.is_referenced() and each.is_global()}
        is_run_at_once = re.compile(r"(list|set|dict)comp|genexpr").fullmatch
        children = table.get_children()
        pending += (
            each for each in children if when_called or each.get_type() == "class" or is_run_at_once(each.get_name())
        )
    return found


def _names_changed_by(statement: ast.stmt) -> set[str]:
    """As by `table[0] = 1`, `parser.add_argument(...)` and `@registry.add`."""
    targets: list[ast.expr] = []
    for node in _outside_definitions(statement):
        if isinstance(node, _DEFINITIONS):
            targets += node.decorator_list
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets += [node.value.func] * isinstance(node.value.func, ast.Attribute)
    return {*filter(None, map(_root_of, targets))}


def _outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, _DEFINITIONS):
        for child in ast.iter_child_nodes(node):
            yield from _outside_definitions(child)


def _root_of(expression: ast.expr) -> str | None:
    while isinstance(expression, ast.Attribute | ast.Subscript | ast.Call):
        expression = expression.func if isinstance(expression, ast.Call) else expression.value
    return expression.id if isinstance(expression, ast.Name) else None
