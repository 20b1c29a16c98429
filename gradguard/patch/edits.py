"""Edits that nest, and the file that results from them. Text outside the edits stays byte for byte."""

from __future__ import annotations

import ast
import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from gradguard.patch.helpers import Helper
from gradguard.patch.hunks import LineChange
from gradguard.patch.source import NoFix, Source, Span, parse
from gradguard.syntax import tree_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Local:
    """A new variable. It gets a free name when the edits are written."""

    hint: str
    owner: Span


class _Torch:
    """Whatever the file calls `torch`."""


TORCH = _Torch()
Part: TypeAlias = str | Span | Local | Helper | _Torch
"""A piece of an edit's new text. A `Span` is the user's own text, with the edits inside it."""


@dataclass(frozen=True)
class Edit:
    """Replaces a span of the source by its parts, written one after another."""

    span: Span
    parts: tuple[Part, ...]
    wraps: bool = False
    """It goes around an operand, and so around an edit that replaces that operand."""


class Editor:
    """Applies edits to a copy of one file, as `edited_file`. Raises `NoFix` unless they give a valid file."""

    def __init__(self, source: Source, edits: Iterable[Edit]) -> None:
        self._source = source
        # In the file's order, and an edit before those that lie within it.
        self._edits = sorted(dict.fromkeys(edits), key=lambda edit: (edit.span.start, -edit.span.end, not edit.wraps))
        self._starts = [edit.span.start for edit in self._edits]
        self._names: dict[Local | Helper, str] = {}
        self._candidates: dict[str, Iterator[str]] = {}
        self._used: set[Edit] = set()
        self._line_end = next(iter(re.findall(r"\r\n|\r|\n", source.text.decode())), "\n")
        self._file_replacements = self._replacements_in_file()
        self.edited_file = self._checked_file()

    def text_of(self, span: Span, outer: tuple[Edit, ...] = ()) -> str:
        """The span's text with its edits applied, but for the `outer` ones, which are being written."""
        return self._spliced(span, self._replacements(span, outer))

    def _replacements(self, span: Span, outer: tuple[Edit, ...] = ()) -> Iterator[tuple[Span, str]]:
        """The outermost edits within the span, written out."""
        position = span.start
        first = bisect.bisect_left(self._starts, span.start)
        stop = bisect.bisect(self._starts, span.end)
        for edit in self._edits[first:stop]:
            if position <= edit.span.start and edit.span.end <= span.end and edit not in outer:
                self._used.add(edit)
                yield edit.span, "".join(self._written(part, (*outer, edit)) for part in edit.parts)
                position = edit.span.end

    def _spliced(self, span: Span, replacements: Iterable[tuple[Span, str]]) -> str:
        """The span's text, with each replacement in its place."""
        pieces = []
        position = span.start
        for (start, end), text in replacements:
            pieces += [self._source.text[position:start].decode(), text]
            position = end
        return "".join(pieces) + self._source.text[position : span.end].decode()

    def _replacements_in_file(self) -> list[tuple[Span, str]]:
        """All the outermost edits, written out, and what they need added after the imports."""
        rest = Span(self._end_of_imports, len(self._source.text))
        head = list(self._replacements(Span(0, rest.start)))
        body = list(self._replacements(rest))
        if len(self._used) != len(self._edits):
            raise NoFix("two rewrites overlap")
        additions = self._additions(self._spliced(rest, body)).replace("\n", self._line_end)
        if additions:
            head.append((Span(rest.start, rest.start), additions))
        return head + body

    def changes(self) -> Iterator[LineChange]:
        """Where the file changes, in lines as a diff counts them: only a line feed ends one."""
        original = self._source.text
        line = 0
        position = 0
        for (start, end), text in self._file_replacements:
            line += original.count(b"\n", position, start)
            position = start
            replaced = original.count(b"\n", start, end)
            yield LineChange(line, line + replaced + 1, text.count("\n") - replaced)

    def _checked_file(self) -> bytes:
        """The edited file in its own encoding, provided that it compiles."""
        source = self._source
        text = self._spliced(Span(0, len(source.text)), self._file_replacements)
        try:
            parse(text.encode(), source.path.name)
            if source.text.decode().encode(source.encoding) != source.raw:
                raise NoFix(f"the encoding {source.encoding} would not keep the file's bytes")
            return text.encode(source.encoding)
        except (SyntaxError, UnicodeError):
            raise NoFix("the rewrite is not valid Python in that position") from None

    def _additions(self, body: str) -> str:
        """The import of torch and the helpers that the file lacks. `body` is the text that will follow them."""
        text = "" if self._imported_torch else "import torch\n"
        for helper, name in self._names.items():
            if isinstance(helper, Helper) and name not in self._source.bindings:
                text += f"\n\n{self._definition(helper, name)}"
        if "def " in text:
            blank_lines = len(list(itertools.takewhile(lambda line: not line.strip(), body.splitlines())))
            text += "\n" * (2 - blank_lines)
        return text

    def _written(self, part: Part, outer: tuple[Edit, ...]) -> str:
        """The text of one part. A new variable or a helper gets its name the first time that it is written."""
        if isinstance(part, Span):
            return self.text_of(part, outer)
        if isinstance(part, Local | Helper):
            if part not in self._names:
                self._names[part] = self._name_for(part)
            return self._names[part]
        return part if isinstance(part, str) else self._torch

    def _name_for(self, part: Local | Helper) -> str:
        """A name that the file does not use yet, or that of the same helper from an earlier patch."""
        hint = part.name if isinstance(part, Helper) else part.hint
        if isinstance(part, Helper) and self._an_earlier_patch_added(part):
            return hint
        numbered = (f"{hint}_{number}" for number in itertools.count(2))
        names = self._candidates.setdefault(hint, itertools.chain([hint], numbered))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def _an_earlier_patch_added(self, helper: Helper) -> bool:
        wanted = ast.dump(tree_of(self._definition(helper, helper.name)).body[0])
        found = [node for node, _ in self._source.bindings.get(helper.name, ())]
        return len(found) == 1 and found[0] in self._source.tree.body and ast.dump(found[0]) == wanted

    def _definition(self, helper: Helper, name: str) -> str:
        return helper.definition.format(name=name, torch=self._torch)

    @cached_property
    def _taken(self) -> set[str]:
        """The names in the file, and those given out since."""
        return {node.id for node in self._source.parents if isinstance(node, ast.Name)} | set(self._source.bindings)

    @cached_property
    def _imported_torch(self) -> str | None:
        """A name for torch that the top of the file binds, and that nothing shadows."""
        first_edit = self._edits[0].span.start
        for name, bindings in self._source.bindings.items():
            nodes = [node for node, origin in bindings if origin == "torch" and not self._source.function_of(node)]
            at_top = [node for node in nodes if node in self._source.tree.body]
            if len(nodes) == len(bindings) and any(self._source.span(node).end <= first_edit for node in at_top):
                return name
        return None

    @cached_property
    def _torch(self) -> str:
        """The name by which the edits call torch: the file's own, or `torch`, whose import is then added."""
        if self._imported_torch:
            return self._imported_torch
        for node, origin in self._source.bindings.get("torch", ()):
            if origin != "torch" or self._is_unbound_at_an_edit(node):
                raise NoFix("the name `torch` means something else there")
        return "torch"

    def _is_unbound_at_an_edit(self, binding: ast.AST) -> bool:
        """Whether an edit lies above this import in its function, where the name is local and has no value yet."""
        function = self._source.function_of(binding)
        if function is None:
            return False
        start = self._source.span(function).start
        end = self._source.span(binding).start
        return any(start <= edit.span.start < end for edit in self._edits)

    @cached_property
    def _end_of_imports(self) -> int:
        """Where additions go: after the imports that precede every edit, or else the docstring or opening comments."""
        body = self._source.tree.body
        last = 0  # the number of the line after which they go
        while last < len(self._source.lines) and self._source.lines[last].startswith(b"#"):
            last += 1
        for statement, following in itertools.pairwise(body):
            if self._source.span(statement).end > self._edits[0].span.start or isinstance(statement, _DEFINITIONS):
                break
            is_docstring = statement is body[0] and ast.get_docstring(self._source.tree) is not None
            ends_its_line = following.lineno != statement.end_lineno
            if ends_its_line and (is_docstring or isinstance(statement, ast.Import | ast.ImportFrom)):
                last = statement.end_lineno or last
        return self._source.offset(last + 1, 0)


def on_one_line(code: str) -> str:
    """The code on one line: as it was written if it has only one, else without its comments."""
    return code if len(code.splitlines()) == 1 else ast.unparse(parse(f"({code}\n)".encode(), "<patch>"))


def joined(items: Sequence[Sequence[Part]]) -> list[Part]:
    """The items' parts, with a comma between items."""
    return [part for item in items for part in (", ", *item)][1:]
