"""A user's Python file as text and as a tree. It is parsed, never imported."""

from __future__ import annotations

import ast
import io
import itertools
import sysconfig
import tokenize
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gradguard.patch.scope import Function, Scope, names_bound_by
from gradguard.records.incident import Culprit, Site
from gradguard.syntax import parsing

_Analysis = TypeVar("_Analysis")


class NoFix(Exception):
    """Raised where only advice can be given. The message says why."""


class Span(NamedTuple):
    """A stretch of `Source.text`, by its offsets."""

    start: int
    end: int


def parse(text: bytes, name: str) -> ast.Module:
    """The tree of this text. Raises `SyntaxError` for all that Python would not compile."""
    with parsing():
        tree = ast.parse(text.decode(), name)
        compile(tree, name, "exec", dont_inherit=True)  # some rules, such as where `:=` may stand, are checked here
    return tree


class Source:
    """One file, with indexes into its tree.

    Each of an incident's ops asks the same questions, so no answer may cost a walk over the file.
    """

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
            for name, origin in names_bound_by(node):
                self.bindings[name].append((node, origin))
        self._scopes: dict[ast.AST, Scope] = {}
        self._analyses: dict[tuple[object, Scope], Any] = {}

    @cached_property
    def is_the_users_own(self) -> bool:
        """Whether the file is outside the standard library, installed packages and GradGuard itself."""
        libraries = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
        installed = {"site-packages", "dist-packages"}.intersection(self.path.parts)
        return not installed and not any(map(self.path.is_relative_to, libraries))

    @cached_property
    def mentions_create_graph(self) -> bool:
        """Whether the file may differentiate something twice."""
        return b"create_graph" in self.text

    def span(self, node: Any) -> Span:
        return Span(self.offset(node.lineno, node.col_offset), self.offset(node.end_lineno, node.end_col_offset))

    def offset(self, line: int, column: int) -> int:
        """The place in `text` of a line, counted from 1, and a column."""
        return self._line_starts[min(line - 1, len(self.lines))] + column

    def text_of(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))].decode()

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes around this one, the innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_of(self, node: ast.AST) -> Function | None:
        """The innermost function around the node; None outside any."""
        return next((outer for outer in self.ancestors(node) if isinstance(outer, Function)), None)

    def scope_of(self, node: ast.AST) -> Scope:
        """The scope of the function around the node, or else of the module."""
        root = self.function_of(node) or self.tree
        if root not in self._scopes:
            self._scopes[root] = Scope(root)
        return self._scopes[root]

    def analysed(self, analysis: Callable[[Source, Scope], _Analysis], node: ast.AST) -> _Analysis:
        """The analysis of the node's scope, which is made once."""
        scope = self.scope_of(node)
        if (analysis, scope) not in self._analyses:
            self._analyses[analysis, scope] = analysis(self, scope)
        return self._analyses[analysis, scope]

    def statement_of(self, node: ast.AST) -> ast.stmt:
        """The innermost statement that is or holds the node."""
        return next(outer for outer in itertools.chain([node], self.ancestors(node)) if isinstance(outer, ast.stmt))

    @cached_property
    def blocks(self) -> dict[ast.stmt, tuple[list[ast.stmt], int]]:
        """For each statement, the list that holds it and its index there."""
        owners = {parent for node, parent in self.parents.items() if isinstance(node, ast.stmt)}
        lists = (value for owner in owners for _, value in ast.iter_fields(owner) if isinstance(value, list))
        return {
            node: (block, index) for block in lists for index, node in enumerate(block) if isinstance(node, ast.stmt)
        }

    @cached_property
    def mention_counts(self) -> Counter[str | None]:
        """How often each word occurs, as a variable or as an attribute."""
        return Counter(getattr(node, "id", None) or getattr(node, "attr", None) for node in self.parents)

    def import_path(self, node: ast.AST) -> str | None:
        """`torch.nn.functional.relu` for `F.relu`; None unless the first name is only ever that import."""
        if isinstance(node, ast.Attribute):
            owner = self.import_path(node.value)
            return owner and f"{owner}.{node.attr}"
        return self._imports.get(node.id) if isinstance(node, ast.Name) else None

    @cached_property
    def _imports(self) -> dict[str, str | None]:
        """The import path of each name whose bindings all agree; None for a name that is no import."""
        origins = {name: {origin for _, origin in bindings} for name, bindings in self.bindings.items()}
        return {name: found.pop() for name, found in origins.items() if len(found) == 1}

    def assigned_to_self(self, node: ast.AST) -> ast.expr | None:
        """The value of `self.name`, if its class assigns it once and nothing else in the file defines it."""
        if not (isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"):
            return None
        owner = next((outer for outer in self.ancestors(node) if isinstance(outer, ast.ClassDef)), None)
        targets = self._definitions.get(node.attr, [])
        if len(targets) != 1 or owner is None or owner not in self.ancestors(targets[0]):
            return None
        statement = self.parents[targets[0]]
        return statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None

    @cached_property
    def _definitions(self) -> dict[str, list[ast.AST]]:
        """What may give an attribute its value: an assignment's target, or a method."""
        found: dict[str, list[ast.AST]] = defaultdict(list)
        for node in self.parents:
            match node:
                case ast.Attribute(attr=name, ctx=ast.Store()) | ast.FunctionDef(name=name):
                    found[name].append(node)
        return found

    def node_at(self, site: Site | Culprit) -> ast.expr | ast.AugAssign | None:
        """The call, operator or subscript at exactly this position."""
        return self._operations.get((site.line, site.column, site.end_line, site.end_column))

    @cached_property
    def _operations(self) -> dict[tuple[int | None, ...], ast.expr | ast.AugAssign]:
        """The nodes that can run an op, by position. Of two in one place, the outer counts."""
        return {
            (*start, node.end_lineno, node.end_col_offset): node
            for node in reversed(self.parents)
            if isinstance(node, ast.Call | ast.BinOp | ast.Subscript | ast.AugAssign)
            for start in _starts_of(node)
        }

    def require_unchanged(self, culprit: Culprit) -> None:
        """Raise `NoFix` unless the culprit's expression and excerpt still read as they did in the incident."""
        assert culprit.line is not None
        now = self.text[self.offset(culprit.line, culprit.column) : self.offset(culprit.end_line, culprit.end_column)]
        same = now.decode(errors="replace").split() == (culprit.expression or "").split()
        if excerpt := culprit.excerpt:
            lines = self.lines[excerpt.first_line - 1 : excerpt.first_line - 1 + len(excerpt.lines)]
            same &= [line.decode().rstrip() for line in lines] == [line.rstrip() for line in excerpt.lines]
        if not same:
            raise NoFix("the source has changed since the incident")


def _starts_of(node: ast.expr | ast.stmt) -> Iterator[tuple[int | None, int]]:
    """The lines and columns at which Python may say that this node begins."""
    yield node.lineno, node.col_offset
    # In a chain of methods over several lines, Python places a call at its method's name.
    if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
        yield method.end_lineno, (method.end_col_offset or 0) - len(method.attr)
