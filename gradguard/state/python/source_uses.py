"""Read from a file's source which of its lines may write to an object, and which read an item."""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple, TypeGuard

from gradguard.syntax import tree_of

_EDIT_THEIR_FIRST_ARGUMENT = frozenset(
    {"copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal", "at", "shuffle"}
)
_EDIT_AN_ARRAY = frozenset({"fill", "put", "sort", "partition"})
_EDIT_A_CONTAINER = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "pop", "popleft", "remove"})


class Act(Enum):
    """What a line does with an object."""

    READS = auto()
    """One of its items."""
    WRITES = auto()
    """To its items or its memory."""
    RESHAPES = auto()
    """Sets one of its attributes, or changes its length."""


class SourceUse(NamedTuple):
    """What some line does with an expression's value."""

    expression: ast.expr
    act: Act


@lru_cache(maxsize=64)
def uses_in(file: str) -> dict[int | None, list[SourceUse]]:
    """The uses in a file, by line."""
    nodes = [*ast.walk(tree_of("".join(linecache.getlines(file))))]
    uses = defaultdict[int | None, list[SourceUse]](list)
    for use in _uses_among(nodes):
        uses[use.expression.lineno].append(use)
    return uses


def _uses_among(nodes: list[ast.AST]) -> Iterator[SourceUse]:
    targets = [target for node in nodes for target in _targets_of(node)]
    yield from (SourceUse(target, Act.WRITES) for target in targets)
    # In `table[i][j] = x`, `table[i]` is loaded only to be written to.
    on_the_way = {part for target in targets for part in ast.walk(target)}
    for node in nodes:
        if _reads_an_item(node) and node not in on_the_way:
            yield SourceUse(node.value, Act.READS)
        elif isinstance(node, ast.AugAssign):
            yield SourceUse(node.target, Act.READS)
        elif isinstance(node, ast.Attribute) and (isinstance(node.ctx, ast.Store) or node.attr in _EDIT_A_CONTAINER):
            yield SourceUse(node.value, Act.RESHAPES)


def _reads_an_item(node: ast.AST) -> TypeGuard[ast.Subscript]:
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)


def _targets_of(node: ast.AST) -> list[ast.expr]:
    """The expressions whose items or memory this node writes to."""
    match node:
        case ast.Subscript(value=target, ctx=ast.Store()) | ast.AugAssign(target=target):
            return [target]
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args, keywords=keywords):
            makes_no_copy = name == "nan_to_num" and any(keyword.arg == "copy" for keyword in keywords)
            found = [keyword.value for keyword in keywords if keyword.arg == "out"]
            if name in _EDIT_THEIR_FIRST_ARGUMENT or makes_no_copy:
                found += args[:1]
            if name in _EDIT_AN_ARRAY:
                found.append(owner)
            return found
    return []
