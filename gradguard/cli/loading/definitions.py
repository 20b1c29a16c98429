"""Cut a script down to the top-level statements that some of its names need. Its training is not among them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Set
from symtable import SymbolTable, symtable

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SETTING = re.compile(r"(sys\.path|os\.environ|torch\.backends)\b|torch\.set_")
"""How a statement begins that later imports or the model's arithmetic may depend on."""
_COMPREHENSION = re.compile(r"(list|set|dict)comp|genexpr")
"""The names that `symtable` gives to the scopes of comprehensions."""


def cut_down(tree: ast.Module, wanted: Iterable[str], given: Set[str]) -> ast.Module:
    """The script with only the statements that the `wanted` names need.

    It keeps imports, settings and classes, and each statement that binds or changes a name which those kept read.
    A class is kept because a saved batch may be of it. What its methods read is kept only if the class is needed.
    The names that are `given` need no statement.
    """
    imported = {name for node in ast.walk(tree) if _is_an_import(node) for name in _names_bound_by(node)}
    # A call such as `torch.save(...)` does not count as a change to `torch`.
    writes = {
        statement: _names_bound_by(statement) | (_names_changed_by(statement) - imported) for statement in tree.body
    }
    kept: set[ast.stmt] = set()
    needed = {*wanted}
    for statement in tree.body:
        if _is_an_import(statement) or _SETTING.match(ast.unparse(statement)):
            kept.add(statement)
            needed |= _names_read_by(statement, when_called=False)
        elif isinstance(statement, ast.ClassDef):
            needed |= _names_read_by(statement, when_called=False)

    def is_missing(statement: ast.stmt) -> bool:
        return statement not in kept and bool((writes[statement] & needed) - given)

    while new := list(filter(is_missing, tree.body)):
        kept.update(new)
        for statement in new:
            if not _is_a_main_guard(statement):  # whose body will not run
                needed |= _names_read_by(statement, when_called=True)
    body = [statement for statement in tree.body if statement in kept or isinstance(statement, ast.ClassDef)]
    return ast.Module(body, [])


def _is_an_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _is_a_main_guard(statement: ast.stmt) -> bool:
    """Whether this is `if __name__ == "__main__":`, with no `else`."""
    return isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test) and not statement.orelse


def _table_of(node: ast.AST) -> SymbolTable:
    return symtable(ast.unparse(node), "<statement>", "exec")


def _names_bound_by(node: ast.AST) -> set[str]:
    symbols = _table_of(node).get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}


def _names_read_by(statement: ast.stmt, when_called: bool) -> set[str]:
    """The global names that it reads. `when_called` adds those in the bodies of its functions."""
    found: set[str] = set()
    pending = [_table_of(statement)]
    while pending:
        table = pending.pop()
        found |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()}
        pending += [child for child in table.get_children() if when_called or _runs_at_once(child)]
    return found


def _runs_at_once(scope: SymbolTable) -> bool:
    """Whether this is a class's body or a comprehension, which unlike a function waits for no call."""
    return scope.get_type() == "class" or bool(_COMPREHENSION.fullmatch(scope.get_name()))


def _names_changed_by(statement: ast.stmt) -> set[str]:
    """The names whose objects it may change, as by `table[0] = 1`, `parser.add_argument(...)` and `@registry.add`."""
    targets: list[ast.expr] = []
    for node in _outside_definitions(statement):
        if isinstance(node, _DEFINITIONS):
            targets += node.decorator_list
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            function = node.value.func
            if isinstance(function, ast.Attribute):
                targets.append(function)
    return {*filter(None, map(_root_of, targets))}


def _outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all that is in it, but for what is inside a function or a class."""
    yield node
    if not isinstance(node, _DEFINITIONS):
        for child in ast.iter_child_nodes(node):
            yield from _outside_definitions(child)


def _root_of(expression: ast.expr) -> str | None:
    """The variable that a chain begins with: `a` for `a.b[0].c()`."""
    while isinstance(expression, ast.Attribute | ast.Subscript | ast.Call):
        expression = expression.func if isinstance(expression, ast.Call) else expression.value
    return expression.id if isinstance(expression, ast.Name) else None
