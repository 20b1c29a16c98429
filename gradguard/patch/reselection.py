"""Find a selection whose result may go into another one.

In `where(a, f(x), 0)[b]`, `b` may discard bad elements that `a` keeps, so `a` alone cannot guard `f`.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from functools import cache

from gradguard.patch.calls import number_in, op_at
from gradguard.patch.scope import Scope
from gradguard.patch.source import Source

_SELECTIONS = ("where", "masked_fill", "masked_select", "index_select", "gather", "nan_to_num", "nansum", "nanmean")


class Reselections:
    """Which of a scope's values may go into a selection, at once or through the variables of later statements."""

    def __init__(self, source: Source, scope: Scope) -> None:
        self._source = source
        self._written_by = cache(_written_by)
        self._operands: set[ast.AST] = set()
        """Every node that lies within a selection."""
        for node in scope.nodes:  # parents come first
            if not isinstance(node, ast.stmt) and (node in self._operands or _selects(source, node)):
                self._operands.update(ast.iter_child_nodes(node))
        self._selected_until = self._follow_backwards(scope)

    def may_select(self, node: ast.AST) -> bool:
        """Whether this node's value may go into a selection."""
        start = self._source.span(node).start
        written = self._written_by(self._source.statement_of(node))
        return node in self._operands or any(self._selected_until.get(name, start) > start for name in written)

    def _follow_backwards(self, scope: Scope) -> dict[str, int]:
        """For each variable, the last offset from which the code that follows can carry it into a selection."""
        until: dict[str, int] = {}
        made_from: dict[str, list[str]] = defaultdict(list)
        for mention in reversed(scope.names):
            written = self._written_by(self._source.statement_of(mention))
            for name in written:
                made_from[name].append(mention.id)
            is_selected = mention in self._operands or any(name in until for name in written)
            if not is_selected:
                continue
            pending = [mention.id]
            for name in pending:  # which grows on the way
                if name not in until:
                    until[name] = self._source.span(mention).start
                    pending += made_from[name]
        return until


def _written_by(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _selects(source: Source, node: ast.AST) -> bool:
    """Whether the node may discard elements by a mask or an index. Slices and literal indices do not count."""
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return not all(isinstance(part, ast.Slice | ast.Constant) or number_in(part) is not None for part in parts)
    op = op_at(source, node)
    return op is not None and op.name in _SELECTIONS
