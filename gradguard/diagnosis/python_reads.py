"""Tell from the source what Python does with a value that it reads from a tensor, as by `item` or `numpy`.

The value cannot be followed as it runs: `math.sqrt` and NumPy hand back plain numbers, and a subclass of `float` would
end up in the user's checkpoints. So the code around the read is searched, by name, and on into its callers.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

from gradguard.diagnosis.own_checks import TESTS_FOR_NAN
from gradguard.diagnosis.sites import frames_of_the_step, site_in
from gradguard.records.incident import Site
from gradguard.state.python.code import is_local
from gradguard.syntax import tree_of

_ONLY_CONVERT = re.compile(
    r"float|int|str|format|round|abs|len|scale|dict|list|tuple|items|values|zip|enumerate|sum|(nan)?mean|sqrt|exp|log\d*"
    r"|item|tolist|numpy|cpu|detach|flatten|reshape|(as)?array|(as_)?tensor|concatenate|cat|stack"
)
_SHOWS = re.compile(r"print|debug|info|warning|log(_[a-z]\w*)?|add_(scalars?|histogram|text)|set_(postfix|description)")
_CHOOSE = re.compile("(arg|f)?(min|max)(imum)?|(arg)?sort(ed)?|clip|where|nan_to_num")
_LEAVES_THE_GRAPH = re.compile("item|float|tolist|detach|data|is(nan|inf|finite)")
_ADD_TO_A_LIST = ("append", "extend")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")

_Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Fate(IntEnum):
    """What Python does with a value, from harmless to worst."""

    SHOWN = 0
    """It ends in logs."""
    STORED = 1
    """It outlasts the function, so that code which is not searched may use it."""
    TRAINED = 2
    """It travels along with the loss, perhaps only in the same tuple."""
    DECIDES = 3
    """It may choose a branch or a loss. So does a value whose code has no source."""


def fate_of_this_read(may_be_tested: bool = False) -> Fate:
    """The fate of a value that Python is reading from a tensor. Call from within the torch call that reads it.

    `may_be_tested` says that `math.isnan` of it is no accident.
    """
    frames = _frames_of_this_read()
    search = _SearchPastTests if may_be_tested else _Search
    return _fate_in(frames, search, is_the_read=True) if frames else Fate.SHOWN  # a trainer's own read


def fate_of_this_result() -> Fate:
    """The fate of the result of any torch call, which may be a tensor. Call from within that call.

    Unlike in `fate_of_this_read`, an `if` that only prints or logs decides nothing.
    """
    frames = _frames_of_this_read()
    return _fate_in(frames, _SearchPastWarnings) if frames else Fate.SHOWN


def this_read_is_of_a_loss() -> bool:
    """Whether the tensor itself goes on to a backward pass, as `loss` does after `total += loss.item()`."""
    frames = _frames_of_this_read()
    if not frames:
        return False
    tree, read = _located(frames[0])
    match read:
        case ast.Call(func=ast.Attribute(value=ast.Name() as tensor)) | ast.Call(args=[ast.Name() as tensor]):
            return _SearchForATensor(tree, read, frames).fate_of_variable(tensor) >= Fate.TRAINED
    return False


def _frames_of_this_read() -> list[FrameType]:
    """The user's frames, from the read out to the function that a trainer has called."""
    frames = []
    is_in_a_comprehension = False
    for frame in frames_of_the_step():
        if not is_in_a_comprehension:  # which is searched as part of its function
            frames.append(frame)
        is_in_a_comprehension = frame.f_code.co_name in _COMPREHENSIONS
    return frames


def _located(frame: FrameType) -> tuple[_Tree, ast.expr | None]:
    """The tree of a frame's file, and the expression that the frame is running. None if there is no source."""
    site = site_in(frame)
    tree = _cached_tree("".join(linecache.getlines(site.file)))
    return tree, tree.expression_at(site)


def _fate_in(frames: list[FrameType], search: type[_Search], is_the_read: bool = False) -> Fate:
    """The fate of the result of what the first frame is running: the read, or else the call that has led to it."""
    if not frames:  # it was returned to the trainer
        return Fate.TRAINED
    tree, node = _located(frames[0])
    if node is None:
        return Fate.DECIDES
    fate = search(tree, node, frames).fate_of(node)
    # What is running may itself use the value, as `losses[index]` and `min(losses, key=...)` do.
    has_a_key = isinstance(node, ast.Call) and any(keyword.arg == "key" for keyword in node.keywords)
    if fate is not Fate.SHOWN and (has_a_key or isinstance(node, ast.Subscript)):
        return Fate.DECIDES
    return Fate.DECIDES if fate is Fate.TRAINED and is_the_read and _may_pick_a_loss(node) else fate


class _Tree:
    """A file's syntax tree, with the way up from each node."""

    def __init__(self, source: str) -> None:
        self.parents = {child: node for node in ast.walk(tree_of(source)) for child in ast.iter_child_nodes(node)}
        self._by_end = defaultdict[object, list[ast.expr]](list)
        for node in self.parents:
            if isinstance(node, ast.expr):
                self._by_end[node.end_lineno, node.end_col_offset].append(node)

    def expression_at(self, site: Site) -> ast.expr | None:
        """The smallest expression that holds the site.

        It is found by its end, since Python starts a method call's site at the method's own line.
        """
        ending = self._by_end[site.end_line, site.end_column]
        holding = [node for node in ending if (node.lineno, node.col_offset) <= (site.line, site.column)]
        return holding[-1] if holding else None

    def ancestors_of(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next(ancestor for ancestor in self.ancestors_of(node) if isinstance(ancestor, _Scope))


_cached_tree = lru_cache(maxsize=32)(_Tree)


class _Search:
    """Follows a value through one function, by the names that it is bound to.

    Statements above the read count too, since a loop may bring them round again.
    """

    def __init__(self, tree: _Tree, read: ast.expr, frames: list[FrameType]) -> None:
        self._tree = tree
        self._scope = tree.scope_of(read)
        self._frame, *self._callers = frames
        self._uses = _uses_in(self._scope)
        self._fates: dict[str, Fate] = {}
        later_steps = (use.lineno for use in self._uses[".step"] if use.lineno > read.lineno)
        self._line_of_the_step = max(later_steps, default=math.inf)

    def fate_of(self, node: ast.AST) -> Fate:
        """The fate of an expression whose value depends on the read."""
        if any(map(self._is_a_log, self._tree.ancestors_of(node))):
            return Fate.SHOWN
        match parent := self._tree.parents[node]:
            case ast.Return() | ast.Lambda():
                return _fate_in(self._callers, type(self)) if self._tree.scope_of(node) is self._scope else Fate.DECIDES
            case ast.Assign(targets=targets, value=value):
                return max(map(self._bound_to, targets)) if node is value else Fate.STORED
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                return self._bound_to(target)
            case ast.NamedExpr(target=target):
                return max(self._bound_to(target), self.fate_of(parent))
            case ast.For(target=target):
                return self._bound_to(target) if all(map(self._is_a_log, parent.body)) else Fate.DECIDES
            case ast.Expr():
                return self._fate_of_a_statement(node)
            case ast.Dict(keys=keys, values=values) if node in values:
                key = keys[values.index(node)]
                fate = self.fate_of(parent)
                is_beside_the_loss = isinstance(key, ast.Constant) and key.value != "loss"
                return Fate.STORED if is_beside_the_loss and fate is Fate.TRAINED else fate
            case ast.expr() | ast.keyword() | ast.comprehension():
                fate = self.fate_of(parent)
                if fate is not Fate.SHOWN and _chooses_by(parent, node):
                    return Fate.DECIDES
                return Fate.DECIDES if fate is Fate.TRAINED and _may_pick_a_loss(parent) else fate
        return Fate.DECIDES  # as the test of an `if`, a `while` or an `assert`

    def _is_a_log(self, statement: ast.AST) -> bool:
        """Whether a statement only prints or logs.

        The user's own method of such a name does not count: it may keep the value, for the step to read back.
        """
        match statement:
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name) as function)):
                if _SHOWS.fullmatch(name):
                    called = _object_named_by(function, self._frame)
                    return not (isinstance(called, FunctionType) and is_local(called.__module__))
        return False

    def _fate_of_a_statement(self, node: ast.AST) -> Fate:
        """The fate of a value within an expression whose result is thrown away. A method's object may keep it."""
        if not isinstance(node, ast.Call):
            return Fate.DECIDES  # a `yield`, or `x > 1 and act()`
        if "backward" in _name_of(node.func):
            return Fate.TRAINED
        if not isinstance(node.func, ast.Attribute):
            return Fate.STORED
        least = Fate.SHOWN if node.func.attr in _ADD_TO_A_LIST else Fate.STORED
        return max(least, self._bound_to(node.func.value))

    def _bound_to(self, target: ast.AST) -> Fate:
        """The fate of a value that is assigned to this target."""
        if isinstance(target, ast.Tuple | ast.List):
            return max(map(self._bound_to, target.elts), default=Fate.SHOWN)
        if isinstance(target, ast.Subscript | ast.Starred):
            return self._bound_to(target.value)
        return self.fate_of_variable(target)

    def fate_of_variable(self, variable: ast.AST) -> Fate:
        """The worst fate of any use of a variable. One that is not local outlasts the function, and so is stored."""
        name = _name_of(variable)
        least = Fate.SHOWN if name in _locals_of(self._scope) else Fate.STORED
        if name not in self._fates and name != "self":
            self._fates[name] = least  # for `total = total + value`
            self._fates[name] = max([least, *map(self._fate_of_use, self._uses[name])])
        return self._fates.get(name, least)

    def _fate_of_use(self, use: ast.expr) -> Fate:
        """The fate of one use of a variable.

        Below the optimizer's step it is too late to choose, as when an epoch's loss is compared with the best.
        """
        fate = self.fate_of(use)
        return min(fate, Fate.STORED) if use.lineno > self._line_of_the_step else fate


class _SearchPastTests(_Search):
    """A search that does not follow the answer of a test for NaN."""

    def fate_of(self, node: ast.AST) -> Fate:
        parent = self._tree.parents[node]
        is_tested = isinstance(parent, ast.Call) and _name_of(parent.func).lstrip(".") in TESTS_FOR_NAN
        return Fate.SHOWN if is_tested else super().fate_of(node)


class _SearchPastWarnings(_Search):
    """A search in which an `if` that only prints or logs decides nothing."""

    def fate_of(self, node: ast.AST) -> Fate:
        match self._tree.parents[node]:
            case ast.If(body=body, orelse=others) if all(map(self._is_a_log, body + others)):
                return Fate.SHOWN
        return super().fate_of(node)


class _SearchForATensor(_Search):
    """A search for the tensor itself. It does not follow what is read from it, or only tested."""

    def fate_of(self, node: ast.AST) -> Fate:
        parent = self._tree.parents[node]
        name = _name_of(parent.func if isinstance(parent, ast.Call) else parent)
        if _LEAVES_THE_GRAPH.fullmatch(name.lstrip(".")) or isinstance(parent, ast.Compare):
            return Fate.SHOWN
        return super().fate_of(node)


def _chooses_by(parent: ast.AST, operand: ast.AST) -> bool:
    """Whether the result is one of several things, with no trace of a NaN in it."""
    match parent:
        case ast.Call(func=function):
            return bool(_CHOOSE.fullmatch(_name_of(function).lstrip(".")))
        case ast.IfExp(test=chooser) | ast.Subscript(slice=chooser):
            return operand is chooser
    return isinstance(parent, ast.Compare | ast.BoolOp)


def _may_pick_a_loss(parent: ast.AST) -> bool:
    """Whether this is a call that may choose a loss by its argument. Any function may, unless it is known not to."""
    if not isinstance(parent, ast.Call):
        return False
    name = _name_of(parent.func).lstrip(".")
    return not (_ONLY_CONVERT.fullmatch(name) or "backward" in name)


def _object_named_by(node: ast.expr, frame: FrameType) -> Any:
    """What a dotted name stands for in this frame, as far as that runs no code. Otherwise None."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_object_named_by(node.value, frame), node.attr, None)
    name = _name_of(node)
    return frame.f_locals.get(name, frame.f_globals.get(name))


def _name_of(node: ast.AST) -> str:
    """The name of a variable or an attribute, or "". An attribute's begins with a dot, whatever it belongs to."""
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


@lru_cache(maxsize=64)
def _uses_in(scope: ast.AST) -> dict[str, list[ast.expr]]:
    """The places at which a scope reads each name."""
    uses = defaultdict[str, list[ast.expr]](list)
    for node in ast.walk(scope):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            uses[_name_of(node)].append(node)
    return uses


@lru_cache(maxsize=64)
def _locals_of(scope: ast.AST) -> set[str]:
    nodes = list(ast.walk(scope))
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)} - shared
