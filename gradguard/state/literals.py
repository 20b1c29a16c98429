"""Read from source code which attributes it fills with an infinity that it spells out."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from enum import Flag, auto
from functools import lru_cache

from gradguard.syntax import tree_of

_SPELLING = re.compile(r"(?P<minus>-|_*neg(ative)?_*)?\+?inf(inity)?", re.IGNORECASE)
_WRITES_AS_IT_IS = re.compile("copy|fill|full|where|pad|register_buffer")
_KEEPS = re.compile(r"detach|clone|to|float|cpu|view|reshape|contiguous|\w*fill\w*")
"""Methods whose result holds what their tensor held."""

_Statement = ast.Assign | ast.AnnAssign | ast.Expr


class Kinds(Flag):
    """Of non-finite values."""

    NONE = 0
    NAN = auto()
    PLUS_INF = auto()
    MINUS_INF = auto()


@lru_cache(maxsize=32)
def literals_by_name(source: str) -> dict[str, Kinds]:
    """For each attribute: the literals in the statements that name it, and in the variables that they copy whole."""
    tree = tree_of(source)
    attributes: dict[str, Kinds] = {}
    constants: dict[str, Kinds] = {}
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    for scope in 2 * [tree, *functions]:  # twice, since a method may come before the one that sets its attribute
        variables = constants if scope is tree else {**constants}
        if isinstance(scope, ast.FunctionDef):
            for parameter in ast.walk(scope.args):  # it hides a constant of the same name
                variables.pop(getattr(parameter, "arg", ""), None)
        for statement in _statements_of(scope):
            _follow(statement, variables, attributes)
    return attributes


def _statements_of(scope: ast.AST) -> Iterator[_Statement]:
    """Its assignments and expression statements in order, without those of inner functions."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, _Statement):
            yield child
        elif not isinstance(child, ast.FunctionDef):
            yield from _statements_of(child)


def _follow(statement: _Statement, variables: dict[str, Kinds], attributes: dict[str, Kinds]) -> None:
    """Credit what a statement writes to with the infinities that it spells out, or copies from a known name."""
    value = statement.value
    targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
    sources = [value]
    if isinstance(statement, ast.Expr):
        if not (isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute)):
            return
        targets = [value.func.value]  # as in `self.mask.fill_(-inf)`
        if value.func.attr == "register_buffer" and value.args:
            targets = [value.args[0]]
    if isinstance(value, ast.Call) and _WRITES_AS_IT_IS.search(_word_of(value.func) or ""):
        sources = [*value.args, *(keyword.value for keyword in value.keywords)]

    kinds = _literals_in(statement)
    for source in filter(None, map(_bare, sources)):
        known = variables if isinstance(source, ast.Name) else variables | attributes  # a class's constants too
        kinds |= known.get(_word_of(source) or "", Kinds.NONE)
    for target in filter(None, map(_bare, targets)):
        name = _word_of(target) or ""
        table = variables if isinstance(target, ast.Name) else attributes
        table[name] = table.get(name, Kinds.NONE) | kinds


def _bare(node: ast.expr | None) -> ast.expr | None:
    """The variable, attribute or name in `self.table[0].data` and `mask.detach().to(device)`."""
    while True:
        if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr == "data"):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _KEEPS.fullmatch(node.func.attr):
            node = node.func.value
        else:
            return node if isinstance(node, ast.Name | ast.Attribute | ast.Constant) else None


def _literals_in(node: ast.AST, is_negated: bool = False) -> Kinds:
    """The infinities that it spells out, as in `-math.inf`, `float("-inf")` and `NEG_INF`."""
    if spelling := _SPELLING.fullmatch(_word_of(node) or ""):
        return Kinds.MINUS_INF if bool(spelling["minus"]) != is_negated else Kinds.PLUS_INF
    is_negated ^= isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    found = Kinds.NONE
    for child in ast.iter_child_nodes(node):
        found |= _literals_in(child, is_negated)
    return found


def _word_of(node: ast.AST) -> str | None:
    """The text of a string, or the name of an attribute or a variable."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else None
    return getattr(node, "attr", None) or getattr(node, "id", None)
