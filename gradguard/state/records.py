"""Read from source code which attributes are mere records: the code overwrites them, and never uses an old value.

A score for each class is one, and so is a table of class weights that each step works out before it uses it. A NaN in
it reaches no later step, and is gone with the next write.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from gradguard.syntax import tree_of

_SHOWS = re.compile(r"print|debug|info|warning|log(_[a-z]\w*)?|add_(scalars?|histogram|text)|set_(postfix|description)")


def is_a_record(name: str, sources: Iterable[str]) -> bool:
    uses = [_uses_in(each) for each in sources]
    return any(name in written for written, _ in uses) and not any(name in read for _, read in uses)


@lru_cache(maxsize=32)
def _uses_in(source: str) -> tuple[set[str], set[str]]:
    """The attributes that it overwrites, and those whose earlier values it may use for anything but a log."""
    nodes = list(ast.walk(tree_of(source)))
    written = [attribute for node in nodes for target in _overwritten_by(node) if (attribute := _attribute_in(target))]
    shown = [each for node in nodes if is_a_log(node) for each in ast.walk(node)]
    harmless = {*written, *shown, *(each for node in nodes for each in _fresh_reads_in(node))}
    harmless |= {each for node in nodes for each in _cleaned_by(node)}
    read = {each.attr for each in nodes if isinstance(each, ast.Attribute) and each not in harmless}
    return {each.attr for each in written}, read


def _fresh_reads_in(node: ast.AST) -> Iterator[ast.Attribute]:
    """Those that follow a write of the whole attribute, in the same block."""
    for block in (each for _, each in ast.iter_fields(node) if isinstance(each, list)):
        fresh: set[str] = set()
        for statement in (each for each in block if isinstance(each, ast.stmt)):
            if fresh:
                yield from (each for each in _attributes_read_at_once(statement) if ast.unparse(each) in fresh)
            fresh |= {ast.unparse(each) for each in _overwritten_by(statement) if isinstance(each, ast.Attribute)}


def _attributes_read_at_once(node: ast.AST) -> Iterator[ast.Attribute]:
    """Not those in a loop or a function, which may run in a later step."""
    if isinstance(node, ast.Attribute):
        yield node
    if not isinstance(node, ast.For | ast.While | ast.FunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _attributes_read_at_once(child)


def _cleaned_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr="nan_to_num" | "nanmean" | "nansum"), args=args):
            return [owner, *args[:1]]
    return []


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
