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
"""With a finite slope at every finite operand."""
UNARY = BOUNDED | {
    *("sqrt", "rsqrt", "square", "reciprocal", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logit"),
    *("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "erfinv", "lgamma", "digamma"),
    *("softplus", "logsigmoid", "gelu", "silu", "neg"),
}
BINARY = frozenset({"add", "sub", "mul", "div", "pow", "atan2", "hypot", "xlogy", "logaddexp"})


@dataclass(frozen=True)
class Op:
    node: ast.Call | ast.BinOp | ast.AugAssign
    name: str
    form: Literal["function", "method", "operator"]
    operands: list[ast.expr]
    """The positional arguments, with a method's tensor first."""
    keywords: list[ast.keyword] = field(default_factory=list)
    in_place: bool = False

    @property
    def is_elementwise(self) -> bool:
        return not self.keywords and self.name in {1: UNARY, 2: BINARY}.get(len(self.operands), ())


def plain_name(name: str) -> str:
    name = name.removeprefix("special_").removesuffix("_").replace("log_sigmoid", "logsigmoid")
    return _SYNONYMS.get(name, f"a{name[3:]}" if name.startswith("arc") else name)


def op_at(source: Source, node: ast.AST | None) -> Op | None:
    """None for what is not an operator, a method or one of torch's functions."""
    match node:
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return Op(node, _OPERATORS[type(node.op)], "operator", [node.left, node.right])
        case ast.AugAssign() if type(node.op) in _OPERATORS:
            return Op(node, _OPERATORS[type(node.op)], "operator", [node.target, node.value], in_place=True)
        case ast.Call(func=function, args=args, keywords=keywords):
            if any(isinstance(each, ast.Starred) for each in args) or any(each.arg is None for each in keywords):
                return None
            if path := source.import_path(function):
                module, _, name = path.rpartition(".")
                known = module in _TORCH_MODULES and not name.endswith("_")
                return Op(node, plain_name(name), "function", args, keywords) if known else None
            if isinstance(function, ast.Attribute) and not _may_be_a_layer(function, args):
                name = function.attr
                return Op(node, plain_name(name), "method", [function.value, *args], keywords, name.endswith("_"))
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
            left, right = number_in(node.left), number_in(node.right)
            return arithmetic[type(node.op)](left, right) if left is not None and right else None
    return None


def _may_be_a_layer(method: ast.Attribute, args: list[ast.expr]) -> bool:
    """`block.softmax(x)` calls a module, and `x.softmax(-1)` a tensor's method."""
    if getattr(method.value, "id", None) == "self" or method.attr in ("linear", "grid_sample"):
        return True
    return method.attr in _LAYER_NAMES and any(number_in(each) is None and ast.unparse(each) != "dim" for each in args)
