"""Find code that may rely on a value's being NaN or infinite, which a patch must then not make finite.

The repair's proof covers one step. A patch also reaches the callers that did not run in it, such as validation. So the
source is followed backwards from each `nanmean`, `isnan` and the like, by names alone: it may find too much.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from gradguard.patch.source import NoFix, Source
from gradguard.records.incident import Culprit

NAN_TESTS = frozenset(
    {"isnan", "isfinite", "nan_to_num", "nanmean", "nansum", "nanmedian", "nanquantile", "nanstd", "nanvar"}
    | {"nanmax", "nanmin", "fmax", "fmin", "isna", "notna", "dropna", "fillna"}
)
INFINITY_TESTS = NAN_TESTS | {"isinf", "isneginf", "isposinf", "clamp", "clamp_min", "clamp_max", "clip"}
_COLLECTING = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "setdefault"})
"""The methods that put their arguments into a container."""
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def require_no_reliance(
    source: Source, node: ast.AST, culprit: Culprit, tests: frozenset[str], open_source: Callable[[str], Source]
) -> None:
    """Raises `NoFix` if the node's value may reach one of the `tests`."""
    if node in _tested_in(source, tests).nodes or _is_tested_by_a_caller(source, node, culprit, tests, open_source):
        raise NoFix("later code may rely on its NaN or infinity, as `nanmean`, `isnan` and a threshold do")


def _is_tested_by_a_caller(
    source: Source, node: ast.AST, culprit: Culprit, tests: frozenset[str], open_source: Callable[[str], Source]
) -> bool:
    """Whether a caller may test the value: a file on the culprit's stack, or one beside those that imports its own."""
    for frame in culprit.stack:
        with suppress(NoFix):
            caller = open_source(frame.file)
            is_another_file = caller.is_the_users_own and caller.path != source.path
            if is_another_file and frame.line in _tested_in(caller, tests).lines_of_calls:
                return True
    name = getattr(source.function_of(node), "name", None)
    if name is None or not source.is_the_users_own:
        return False
    folders = {source.path.parent, *(Path(frame.file).parent for frame in culprit.stack)}
    return any(
        name in _tested_in(importer, tests).functions for importer in _importers(source, name, folders, open_source)
    )


def _importers(source: Source, name: str, folders: set[Path], open_source: Callable[[str], Source]) -> Iterator[Source]:
    """The files in these folders that import the source's module and mention `name`."""
    stem = source.path.stem
    own_folders = (folder for folder in folders if "site-packages" not in folder.parts)
    files = (file for folder in own_folders for file in folder.glob("*.py"))
    for file in files:
        with suppress(NoFix, OSError):
            text = file.read_bytes()
            if stem.encode() in text and name.encode() in text:  # which spares most files the parsing
                other = open_source(str(file))
                origins = (origin for bindings in other.bindings.values() for _, origin in bindings if origin)
                if any(stem in origin.split(".") for origin in origins):
                    yield other


def _tested_in(source: Source, tests: frozenset[str]) -> _Tested:
    return source.analysed(_ANALYSES[tests], source.tree)


class _Tested:
    """The expressions of one file whose value may reach a test. Each is visited once."""

    def __init__(self, tests: frozenset[str], source: Source, _: object) -> None:
        self._source = source
        self.nodes: set[ast.AST] = set()
        self.functions: set[str] = set()
        """The names of the functions whose results may reach a test."""
        self.lines_of_calls: set[int] = set()
        """The lines of the calls whose results may."""
        pending = [node for node in source.parents if _is_a_test(source, node, tests)]
        if not pending:
            return
        self._sources: dict[tuple[object, str], list[ast.AST]] = defaultdict(list)
        """What may give its value to a variable of a scope, or with None to an attribute or a function's result."""
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        for node in source.parents:
            self._index(node)
        for writes in self._sources.values():
            writes.sort(key=lambda write: source.span(write).start, reverse=True)
        while pending:
            node = pending.pop()
            if node not in self.nodes:
                self.nodes.add(node)
                pending += [*ast.iter_child_nodes(node), *self._feeding(node)]

    def _index(self, node: ast.AST) -> None:
        """Note what this node assigns, returns or calls."""
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._write(target, value)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                self._write(node.target, node if isinstance(node, ast.AugAssign) else node.value)
            case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                self._write(target, value)
            case ast.Return(value=ast.expr() as value) | ast.Yield(value=ast.expr() as value):
                self._sources[None, getattr(self._source.function_of(node), "name", "")].append(value)
            case ast.Call(func=function):
                self._calls[_word(function)].append(node)
                # `losses.append(x)` and `total.add_(x)` write to their owner.
                if isinstance(function, ast.Attribute) and (function.attr in _COLLECTING or function.attr[-1] == "_"):
                    self._write(function.value, node)

    def _write(self, target: ast.AST, value: ast.AST) -> None:
        """Note that the value may end up in each variable or attribute of the target."""
        match target:
            case ast.Name(id=name):
                self._sources[self._source.function_of(target), name].append(value)
            case ast.Attribute(attr=name):
                self._sources[None, name].append(value)
            case ast.Subscript(value=whole) | ast.Starred(value=whole):
                self._write(whole, value)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part in parts:
                    self._write(part, value)

    def _feeding(self, node: ast.AST) -> Iterator[ast.AST]:
        """What may give this node its value, besides its children. Each is taken out of the index, to come up once."""
        if isinstance(node, ast.Call):
            self.functions.add(_word(node.func))
            self.lines_of_calls.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
            if self._may_call_a_module(node):
                yield from self._sources.pop((None, "forward"), ())
        elif isinstance(node, ast.Attribute):
            yield from self._sources.pop((None, node.attr), ())
        elif isinstance(node, ast.Name):
            yield from self._feeding_a_variable(node)

    def _may_call_a_module(self, call: ast.Call) -> bool:
        """Whether this is `model(x)` or `self.layer(x)`, which may run any `forward` in the file."""
        owner = call.func.value if isinstance(call.func, ast.Attribute) else call.func
        is_a_layer = isinstance(owner, ast.Name) and (owner is call.func or owner.id == "self")
        return is_a_layer and not self._source.import_path(call.func)

    def _feeding_a_variable(self, use: ast.Name) -> Iterator[ast.AST]:
        """The writes that this use may see, and for a parameter the arguments of its function's calls."""
        source = self._source
        function = source.function_of(use)
        outer = [node for node in source.ancestors(use) if isinstance(node, ast.FunctionDef) and node is not function]
        for scope in (*outer, None):
            yield from self._sources.pop((scope, use.id), ())
        # A later write counts only in a loop: `keep = ~error.isnan()` may come before `error = error * keep`.
        loops = [node for node in source.ancestors(use) if isinstance(node, _LOOPS)]
        end = source.span(loops[-1] if loops else source.statement_of(use)).end
        writes = self._sources[function, use.id]
        while writes and source.span(writes[-1]).start < end:
            yield writes.pop()
        for name in self._functions_that_take(use):
            for call in self._calls.pop(name, ()):
                yield from (*call.args, *call.keywords)

    def _functions_that_take(self, use: ast.Name) -> Iterator[str]:
        """The names of the functions whose parameter this is. A lambda goes by the variable that holds it."""
        for scope in self._source.ancestors(use):
            if isinstance(scope, ast.FunctionDef) and use.id in _parameters_of(scope):
                yield scope.name
            elif isinstance(scope, ast.Lambda) and use.id in _parameters_of(scope):
                holders = getattr(self._source.parents[scope], "targets", ())
                yield from map(_word, holders)


# Made once, since `Source.analysed` caches by the analysis itself.
_ANALYSES = {tests: partial(_Tested, tests) for tests in (NAN_TESTS, INFINITY_TESTS)}


def _is_a_test(source: Source, node: ast.AST, tests: frozenset[str]) -> bool:
    """Whether the node treats a NaN in its own way: `x != x`, a threshold, or a call of one of the `tests`."""
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
        return ast.dump(node.left) == ast.dump(node.comparators[0])
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
        return _may_choose_a_result(source, node)
    return isinstance(node, ast.Call) and _word(node.func).removesuffix("_") in tests


def _may_choose_a_result(source: Source, comparison: ast.Compare) -> bool:
    """Whether this may be a threshold, which leaves out a NaN along with the outliers.

    An assertion chooses nothing, nor does `if loss < best: best = loss`.
    """
    statement = source.statement_of(comparison)
    if source.function_of(comparison) is None or isinstance(statement, ast.Assert):
        return False
    assignments = (node for node in ast.walk(statement) if isinstance(node, ast.Assign) and node is not statement)
    targets = (target for assignment in assignments for target in assignment.targets)
    written = (node for target in targets for node in ast.walk(target))
    sides = {*map(ast.unparse, [comparison.left, *comparison.comparators])}
    return sides.isdisjoint(map(ast.unparse, written))


def _word(node: ast.AST) -> str:
    """The name of a variable or an attribute; empty for any other node."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _parameters_of(function: ast.FunctionDef | ast.Lambda) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} - {"self"}
