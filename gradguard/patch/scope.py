"""Where a function's variables are read and written, found in one walk however many ops ask."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_POSITION = attrgetter("lineno", "col_offset")


class Scope:
    """A function or a module, with everything that is nested in it."""

    def __init__(self, root: Function | ast.Module) -> None:
        self.root = root
        self.nodes = list(ast.walk(root))
        self.names = sorted((node for node in self.nodes if isinstance(node, ast.Name)), key=_POSITION)
        self.mentions: dict[str, list[ast.Name]] = defaultdict(list)
        """Each variable's reads and writes, in the order of the source."""
        for name in self.names:
            self.mentions[name.id].append(name)
        self.has_outer_variables = any(isinstance(node, ast.Global | ast.Nonlocal) for node in self.nodes)
        inner = (node for node in self.nodes[1:] if isinstance(node, Function))
        self.in_inner_functions = {
            node.id for function in inner for node in ast.walk(function) if isinstance(node, ast.Name)
        }
        """The variables that a nested function or a lambda mentions."""


def names_bound_by(node: ast.AST) -> Iterator[tuple[str, str | None]]:
    """The names that this node binds, each with its import path if it has one."""
    match node:
        case ast.Import(names=aliases):
            for alias in aliases:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        case ast.ImportFrom(names=aliases):
            for alias in aliases:
                yield alias.asname or alias.name, f"{'.' * node.level}{node.module}.{alias.name}"
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.arg(arg=name):
            yield name, None
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name, None
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            yield name, None
