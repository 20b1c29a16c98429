"""One view of an op's many spellings: `torch.div(a, b)`, `a.div(b)`, `a / b`, `a.div_(b)` and `a /= b`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from gradguard.patch.source import Source

_OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_SYNONYMS = {"divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub"}
_LAYER_NAMES = ("softmax", "log_softmax", "logsumexp", "norm")
_TORCH_MODULES = ("torch", "torch.nn.functional", "torch.special")

LINEAR = frozenset({"add", "sub", "neg", "mul"})
BOUNDED = frozenset({"sin", "cos", "tanh", "atan", "sigmoid", "erf", "abs"})
"""The ops with a finite slope at every finite operand."""
UNARY = BOUNDED | {
    *("sqrt", "rsqrt", "square", "reciprocal", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logit"),
    *("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "erfinv", "lgamma", "digamma"),
    *("softplus", "logsigmoid", "gelu", "silu", "neg"),
}
BINARY = frozenset({"add", "sub", "mul", "div", "pow", "atan2", "hypot", "xlogy", "logaddexp"})


@dataclass(frozen=True)
class Op:
    """A call or an operator in the source, under its plain name."""

    node: ast.Call | ast.BinOp | ast.AugAssign
    name: str
    form: Literal["function", "method", "operator"]
    operands: list[ast.expr]
    """The positional arguments, with a method's tensor first."""
    keywords: list[ast.keyword] = field(default_factory=list)
    in_place: bool = False

    @property
    def is_elementwise(self) -> bool:
        if self.keywords:
            return False
        if len(self.operands) == 1:
            return self.name in UNARY
        return len(self.operands) == 2 and self.name in BINARY


def plain_name(name: str) -> str:
    """One name for all of an op's aliases: `div` for `true_divide_`, and `asin` for `arcsin`."""
    name = name.removeprefix("special_").removesuffix("_").replace("log_sigmoid", "logsigmoid")
    if name.startswith("arc"):
        return f"a{name.removeprefix('arc')}"
    return _SYNONYMS.get(name, name)


def op_at(source: Source, node: ast.AST | None) -> Op | None:
    """The op that this node spells; None for what is not an operator, a method or one of torch's functions."""
    match node:
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return Op(node, _OPERATORS[type(node.op)], "operator", [node.left, node.right])
        case ast.AugAssign() if type(node.op) in _OPERATORS:
            return Op(node, _OPERATORS[type(node.op)], "operator", [node.target, node.value], in_place=True)
        case ast.Call():
            return _called_op(source, node)
    return None


def _called_op(source: Source, call: ast.Call) -> Op | None:
    # `*args` and `**options` hide which operand is which.
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    if any(keyword.arg is None for keyword in call.keywords):
        return None
    function = call.func
    if path := source.import_path(function):
        module, _, name = path.rpartition(".")
        is_known = module in _TORCH_MODULES and not name.endswith("_")
        return Op(call, plain_name(name), "function", call.args, call.keywords) if is_known else None
    if isinstance(function, ast.Attribute) and not _may_be_a_layer(function, call.args):
        name = function.attr
        operands = [function.value, *call.args]
        return Op(call, plain_name(name), "method", operands, call.keywords, in_place=name.endswith("_"))
    return None


def number_in(node: ast.AST) -> float | None:
    """The value of a literal such as `-1 / 3`."""
    arithmetic: dict[type, Callable[[Any, Any], float]] = {ast.Div: operator.truediv, ast.Mult: operator.mul}
    match node:
        case ast.Constant(value=int(value) | float(value)):
            return value
        case ast.UnaryOp(op=ast.USub()) if (inner := number_in(node.operand)) is not None:
            return -inner
        case ast.BinOp() if type(node.op) in arithmetic:
            left = number_in(node.left)
            right = number_in(node.right)
            return arithmetic[type(node.op)](left, right) if left is not None and right else None
    return None


def _may_be_a_layer(method: ast.Attribute, args: list[ast.expr]) -> bool:
    """Whether this may call a module, as `block.softmax(x)` does. `x.softmax(-1)` calls a tensor's method."""
    if getattr(method.value, "id", None) == "self" or method.attr in ("linear", "grid_sample"):
        return True
    return method.attr in _LAYER_NAMES and any(number_in(arg) is None and ast.unparse(arg) != "dim" for arg in args)
