"""A user's Python file as text and as a tree. It is parsed, never imported."""

from __future__ import annotations

import ast
import io
import itertools
import sysconfig
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gradguard.incident import Culprit, Site

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class NoFix(Exception):
    """The message says why only advice can be given."""


class Span(NamedTuple):
    """Offsets into `Source.text`."""

    start: int
    end: int


def parse(text: bytes, name: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the user's escape sequences, which Python has already reported
        tree = ast.parse(text.decode(), name)
        compile(tree, name, "exec", dont_inherit=True)  # some rules, such as where `:=` may stand, are checked here
    return tree


class Source:
    def __init__(self, file: str) -> None:
        try:
            self.path = Path(file).resolve()
            if not self.path.is_file():
                raise NoFix("its source is not a file on this machine")
            self.raw = self.path.read_bytes()
            self.encoding = tokenize.detect_encoding(io.BytesIO(self.raw).readline)[0]
            self.text = self.raw.decode(self.encoding).encode()
            """In UTF-8, whose bytes Python's columns count."""
            self.tree = parse(self.text, file)
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            raise NoFix(f"its source cannot be read: {error}") from None
        self.lines = self.text.splitlines(keepends=True)
        self._line_starts = [0, *itertools.accumulate(map(len, self.lines))]
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self.bindings: dict[str, list[tuple[ast.AST, str | None]]] = defaultdict(list)
        """Each name's bindings in any scope, with the import path if that is one."""
        for node in self.parents:
            for name, origin in _names_bound_by(node):
                self.bindings[name].append((node, origin))

    @property
    def is_the_users_own(self) -> bool:
        libraries = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[2])
        installed = {"site-packages", "dist-packages"}.intersection(self.path.parts)
        return not installed and not any(map(self.path.is_relative_to, libraries))

    def span(self, node: Any) -> Span:
        return Span(self.offset(node.lineno, node.col_offset), self.offset(node.end_lineno, node.end_col_offset))

    def offset(self, line: int, column: int) -> int:
        return self._line_starts[min(line - 1, len(self.lines))] + column

    def text_of(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))].decode()

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_of(self, node: ast.AST) -> Function | None:
        return next((each for each in self.ancestors(node) if isinstance(each, Function)), None)

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *self.ancestors(node)) if isinstance(each, ast.stmt))

    def import_path(self, node: ast.AST) -> str | None:
        """`torch.nn.functional.relu` for `F.relu`; None unless the first name is only ever that import."""
        if isinstance(node, ast.Attribute):
            return (owner := self.import_path(node.value)) and f"{owner}.{node.attr}"
        origins = {origin for _, origin in self.bindings.get(node.id, ())} if isinstance(node, ast.Name) else set()
        return origins.pop() if len(origins) == 1 else None

    def assigned_to_self(self, node: ast.AST) -> ast.expr | None:
        """The value of `self.name`, if its class assigns it once and nothing else in the file defines it."""
        if not (isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"):
            return None
        owner = next((each for each in self.ancestors(node) if isinstance(each, ast.ClassDef)), None)
        targets = [
            each
            for each in self.parents
            if isinstance(each, ast.Attribute) and each.attr == node.attr and isinstance(each.ctx, ast.Store)
        ]
        is_a_method = any(isinstance(binding, ast.FunctionDef) for binding, _ in self.bindings.get(node.attr, ()))
        if is_a_method or len(targets) != 1 or owner is None or owner not in self.ancestors(targets[0]):
            return None
        statement = self.parents[targets[0]]
        return statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None

    def node_at(self, site: Site | Culprit) -> ast.expr | ast.AugAssign | None:
        for node in self.parents:
            if isinstance(node, ast.Call | ast.BinOp | ast.Subscript | ast.AugAssign) and (
                (node.end_lineno, node.end_col_offset) == (site.end_line, site.end_column)
                and (site.line, site.column) in _starts_of(node)
            ):
                return node
        return None

    def require_unchanged(self, culprit: Culprit) -> None:
        assert culprit.line is not None
        now = self.text[self.offset(culprit.line, culprit.column) : self.offset(culprit.end_line, culprit.end_column)]
        same = now.decode(errors="replace").split() == (culprit.expression or "").split()
        if excerpt := culprit.excerpt:
            lines = self.lines[excerpt.first_line - 1 :][: len(excerpt.lines)]
            same &= [line.decode().rstrip() for line in lines] == [line.rstrip() for line in excerpt.lines]
        if not same:
            raise NoFix("the source has changed since the incident")


def _starts_of(node: ast.expr | ast.stmt) -> Iterator[tuple[int | None, int]]:
    yield node.lineno, node.col_offset
    # In a chain of methods over several lines, Python places a call at its method's name.
    if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
        yield method.end_lineno, (method.end_col_offset or 0) - len(method.attr)


def _names_bound_by(node: ast.AST) -> Iterator[tuple[str, str | None]]:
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
