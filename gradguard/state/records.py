"""Read from source code which attributes are mere records: the code overwrites and logs them, and never uses them.

A score for each class is one. A NaN in it reaches no later step, and is gone with the next write.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import lru_cache

from gradguard.syntax import tree_of

_SHOWS = re.compile(r"print|debug|info|warning|log(_[a-z]\w*)?|add_(scalars?|histogram|text)|set_(postfix|description)")


def is_a_record(name: str, sources: Iterable[str]) -> bool:
    uses = [_uses_in(each) for each in sources]
    return any(name in written for written, _ in uses) and not any(name in read for _, read in uses)


@lru_cache(maxsize=32)
def _uses_in(source: str) -> tuple[set[str], set[str]]:
    """The attributes that it overwrites, and those that it reads for anything but a log."""
    nodes = list(ast.walk(tree_of(source)))
    written = [attribute for node in nodes for target in _overwritten_by(node) if (attribute := _attribute_in(target))]
    shown = [each for node in nodes if is_a_log(node) for each in ast.walk(node)]
    harmless = {*written, *shown}
    read = {each.attr for each in nodes if isinstance(each, ast.Attribute) and each not in harmless}
    return {each.attr for each in written}, read


def _overwritten_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Assign(targets=targets):
            return targets
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr="copy_" | "fill_" | "zero_"))):
            return [target]
    return []


def _attribute_in(target: ast.expr) -> ast.Attribute | None:
    """That of `self.scores.data[0]` is `self.scores`."""
    match target:
        case ast.Subscript(value=inner) | ast.Attribute(value=inner, attr="data"):
            return _attribute_in(inner)
    return target if isinstance(target, ast.Attribute) else None


def is_a_log(node: ast.AST) -> bool:
    """A logarithm is no statement by itself, as `self.log(...)` is."""
    match node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name))):
            return bool(_SHOWS.fullmatch(name))
    return False
