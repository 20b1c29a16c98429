"""The two shapes of a guard in the source: `where` around an operand, and a helper around a call."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from gradguard.patch.calls import Op, number_in
from gradguard.patch.edits import TORCH, Edit, Local, Part, joined
from gradguard.patch.helpers import Helper
from gradguard.patch.source import NoFix, Source, Span

_OPERATOR_SIGN = re.compile(rb"(?:#[^\r\n]*|[\s\\)])*?([ \t]*(?:\*\*|[*/@+-]))")
"""From the end of a left operand, past comments and closing brackets, to the sign with the spaces before it."""


@dataclass(frozen=True)
class Operand:
    """An operand that a rewrite reads several times, and evaluates once."""

    first: tuple[Part, ...]
    """Its first reading, which binds a new variable with `:=` unless the operand is a name."""
    again: Part
    """Each later reading."""

    @classmethod
    def at(cls, source: Source, node: ast.expr, hint: str = "operand") -> Operand:
        if isinstance(node, ast.Name):
            return cls((node.id,), node.id)
        local = Local(hint, source.span(node))
        return cls(("(", local, " := ", source.span(node), ")"), local)

    def fill(self, template: str, already_read: bool = False) -> list[Part]:
        """The template with this operand for each `{}`."""
        head, *tails = template.split("{}")
        parts: list[Part] = [head]
        for index, tail in enumerate(tails):
            is_first_reading = index == 0 and not already_read
            parts += [*self.first, tail] if is_first_reading else [self.again, tail]
        return parts


def where(condition: Sequence[Part], chosen: Sequence[Part], other: Sequence[Part]) -> list[Part]:
    """A call of `torch.where`."""
    return [TORCH, ".where(", *joined([condition, chosen, other]), ")"]


def around_operand(source: Source, op: Op, index: int, parts: Sequence[Part]) -> list[Edit]:
    """Put `parts` in place of the op's operand at `index`. An op in place becomes `x.copy_(parts.op())`."""
    if op.in_place:
        name = _edited_name(op)
        if index or op.form != "method":
            raise NoFix("the op works in place")
        method = op.node.func  # type: ignore[union-attr]
        arguments = Span(source.span(method).end, source.span(op.node).end)
        return [Edit(source.span(op.node), (f"{name}.copy_(", *parts, f".{op.name}", arguments, ")"))]
    start, end = source.span(op.operands[index])
    # A call needs no brackets around it, so those of `(a + b).sqrt()` go too. Those of `sqrt(a + b)` must stay.
    has_own_brackets = op.form == "operator" or (op.form == "method" and index == 0)
    inside = start > source.span(op.node).start and end < source.span(op.node).end
    is_bracketed = source.text[start - 1 : start] == b"(" and source.text[end : end + 1] == b")"
    if has_own_brackets and inside and is_bracketed:
        start -= 1
        end += 1
    return [Edit(Span(start, end), tuple(parts), wraps=True)]


def through_helper(source: Source, op: Op, helper: Helper, pass_op: bool = True) -> list[Edit]:
    """Write `helper(torch.div, a, b)` for `a / b`, or without `pass_op`, `helper(a, b)`."""
    call: list[Part] = [helper, "("]
    if pass_op:
        call += [*_function_of(source, op), ", "]
    call += _arguments_of(source, op, copy_first=op.in_place and helper.saves_operands)
    if op.in_place:  # copy_ keeps what an edit in place means: the dtype, and every alias seeing it
        call = [f"{_edited_name(op)}.copy_(", *call, ")"]
    return [Edit(source.span(op.node), tuple(call))]


def _function_of(source: Source, op: Op) -> list[Part]:
    """The op as something to call: the user's own spelling if that is one, or else torch's function."""
    if isinstance(op.node, ast.Call) and op.form == "function":
        return [source.span(op.node.func)]
    return [TORCH, f".{op.name}"]


def _arguments_of(source: Source, op: Op, copy_first: bool) -> list[Part]:
    """The operands as a call's arguments, with its closing bracket. They keep their order, text and comments."""
    node = op.node
    start, end = source.span(node)
    copy = ".clone()" if copy_first else ""
    if isinstance(node, ast.AugAssign):
        _require_a_tensor(source, node)
        return [f"{_edited_name(op)}{copy}, ", _after(source, b"=", node.target, end), ")"]
    if isinstance(node, ast.BinOp):
        sign = _OPERATOR_SIGN.match(source.text, source.span(node.left).end)
        assert sign is not None
        comma = "," if source.text[sign.end()] in b" \r\n" else ", "
        return [Span(start, sign.start(1)), comma, Span(sign.end(), end), ")"]
    arguments = _after(source, b"(", node.func, end)
    if op.form == "function":
        return [arguments]
    dot = source.text.rindex(b".", start, source.span(node.func).end)
    comma = ", " if node.args or node.keywords else ""
    return [Span(start, dot), copy, comma, arguments]


def _edited_name(op: Op) -> str:
    """The variable that an op in place edits. Raises `NoFix` if it edits anything else."""
    if not isinstance(op.operands[0], ast.Name):
        raise NoFix("the op works in place on something that would be evaluated twice")
    return op.operands[0].id


def _require_a_tensor(source: Source, edit: ast.AugAssign) -> None:
    """Raise `NoFix` if the edited variable may hold a Python number.

    After `total = 0` and a loop that did not run, `total /= count` works and `total.copy_` does not.
    """
    for mention in source.scope_of(edit).mentions.get(ast.unparse(edit.target), ()):
        if isinstance(mention.ctx, ast.Store):
            statement = source.statement_of(mention)
            if isinstance(statement, ast.Assign | ast.AnnAssign) and _may_be_a_number(statement.value):
                raise NoFix("the op works in place on something that may be a Python number")


def _may_be_a_number(value: ast.expr | None) -> bool:
    if isinstance(value, ast.Tuple):
        return any(map(_may_be_a_number, value.elts))
    if isinstance(value, ast.IfExp):
        return _may_be_a_number(value.body) or _may_be_a_number(value.orelse)
    is_a_builtin_sum = isinstance(value, ast.Call) and getattr(value.func, "id", None) == "sum"
    return is_a_builtin_sum or (value is not None and number_in(value) is not None)


def _after(source: Source, sign: bytes, node: ast.AST, end: int) -> Span:
    """The text up to `end` that follows the first `sign` after the node, without a leading space."""
    start = source.text.index(sign, source.span(node).end) + 1
    if source.text[start : start + 1] == b" ":
        start += 1
    return Span(start, end)
