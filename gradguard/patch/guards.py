"""For each kind of op, a rewrite that stops the gradient where the guard's swap stopped it.

`where(keep, x, x.detach())` has the value of `x`, and its backward selects, so it stops a NaN. A constant takes the
place of `x.detach()` only where the source proves that nothing reads those elements.

Each returns no edits if it does not fit the op. `twice` means that the op may be differentiated twice.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass

from gradguard.patch import helpers
from gradguard.patch.calls import Op, number_in
from gradguard.patch.edits import TORCH, Edit, Part, on_one_line
from gradguard.patch.masks import Mask
from gradguard.patch.source import Source
from gradguard.patch.wrapping import Operand, around_operand, through_helper, where
from gradguard.records.incident import Culprit


@dataclass(frozen=True)
class _Domain:
    """Where an op has a finite slope: as code, and as a test of the operand that the incident recorded."""

    code: str
    holds: Callable[[float], bool]


_POSITIVE = _Domain("{} > 0", lambda x: x > 0)
_NONZERO = _Domain("{}.abs() > 0", lambda x: abs(x) > 0)
_DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10"), _POSITIVE),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), _Domain("{}.abs() < 1", lambda x: abs(x) < 1)),
    "acosh": _Domain("{} > 1", lambda x: x > 1),
    "log1p": _Domain("{} > -1", lambda x: x > -1),
    "reciprocal": _NONZERO,
}
_HARMLESS_OPERANDS = {"acos": "0", "asin": "0", "atanh": "0", "erfinv": "0", "acosh": "2", "logit": "0.5"}
"""An operand at which the op has a finite slope, for those ops where 1 is not one."""
_SINGULAR_AT_ONE = ("acos", "asin", "atanh", "erfinv", "acosh", "logit")
_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits")
_MIXING_LAYERS = ("Linear", "LazyLinear", "LayerNorm", "RMSNorm")
_ELEMENTWISE_LAYERS = ("ReLU", "LeakyReLU", "GELU", "SiLU", "ELU", "Mish", "Tanh", "Sigmoid", "Softplus", "Dropout")


def by_the_selection(source: Source, op: Op, culprit: Culprit, mask: Mask, twice: bool) -> list[Edit]:
    """The double `where`. An element that the selection keeps is untouched, so a real fault there still shows."""
    values = _values(culprit)
    if op.in_place or not op.is_elementwise or not culprit.shape:
        return []
    index = len(op.operands) - 1 if op.name == "div" else 0
    # The mask broadcasts the operand, which would change the result's dtype if that were a scalar.
    others = op.operands[:index] + op.operands[index + 1 :]
    others_are_literal = all(number_in(other) is not None for other in others)
    is_singular = len(values) == 2 and not 0 < abs(values[1]) < math.inf
    differs_by_element = is_singular and culprit.count < math.prod(culprit.shape)
    if not (others_are_literal or (op.name == "div" and differs_by_element)):
        return []
    node = op.operands[index]
    condition: list[Part] = [on_one_line(source.text_of(mask.condition))]
    if mask.any_value_will_do:
        kept: list[Part] = [source.span(node)]
        harmless: list[Part] = [_HARMLESS_OPERANDS.get(op.name, "1")]
        gate = where(condition, kept, harmless) if mask.keeps else where(condition, harmless, kept)
    elif others_are_literal and not twice:
        operand = Operand.at(source, node)
        if_true, if_false = ("{}", "{}.detach()") if mask.keeps else ("{}.detach()", "{}")
        gate = where(condition, operand.fill(if_true), operand.fill(if_false, already_read=True))
    else:
        return []
    return around_operand(source, op, index, gate)


def by_the_domain(source: Source, op: Op, culprit: Culprit, twice: bool, factor: ast.expr | None = None) -> list[Edit]:
    """No gradient where the operand is outside the op's domain.

    `factor` is a mask that the result is multiplied by. Where that is not zero, a fault still shows in the gradient.
    """
    values = _values(culprit)
    domain = _domain_of(op, values)
    if domain is None or domain.holds(values[0]) or (op.in_place and op.form == "operator"):
        return []
    operand = Operand.at(source, op.operands[0])
    if twice:
        return _inside_and_outside(source, op, operand, domain)
    keep = operand.fill(domain.code)
    if factor is not None:
        is_not_zero = ast.unparse(ast.Compare(factor, [ast.NotEq()], [ast.Constant(0)]))
        keep = ["(", *keep, f") | ({is_not_zero})"]
    gate = where(keep, [operand.again], [operand.again, ".detach()"])
    return around_operand(source, op, 0, gate)


def _inside_and_outside(source: Source, op: Op, operand: Operand, domain: _Domain) -> list[Edit]:
    """Compute the op inside its domain with a gradient, and outside it without, and choose between the two.

    A backward pass that has a graph of its own must not meet the singular point at all.
    """
    if op.in_place or "#" in source.text_of(op.node):  # a comment would be lost
        return []
    rest = "".join(f", {source.text_of(other)}" for other in op.operands[1:])
    is_inside = operand.fill(domain.code, already_read=True)
    safe = where(is_inside, [operand.again], [_HARMLESS_OPERANDS.get(op.name, "1")])
    inside: list[Part] = [TORCH, f".{op.name}(", *safe, f"{rest})"]
    outside: list[Part] = [TORCH, f".{op.name}(", operand.again, f".detach(){rest})"]
    return [Edit(source.span(op.node), tuple(where(operand.fill(domain.code), inside, outside)))]


def by_the_base(source: Source, op: Op, culprit: Culprit) -> list[Edit]:
    """For `x ** p` at zero, with `p` a variable: the slope is infinite only while `p` is below one."""
    values = _values(culprit)
    if op.name != "pow" or not op.is_elementwise or op.in_place or len(values) != 2:
        return []
    base, exponent = values
    if base != 0 or exponent >= 1:
        return []
    return through_helper(source, op, helpers.POWER_FLAT_AT_ZERO, pass_op=False)


def by_the_result(source: Source, op: Op, culprit: Culprit) -> list[Edit]:
    """No gradient through non-finite results, or through the origin of a two-argument angle or length."""
    values = _values(culprit)
    is_loss = op.name in _LOSSES and op.form == "function" and len(op.operands) == 2 and bool(culprit.shape)
    if is_loss and any(keyword.arg in ("weight", "pos_weight") for keyword in op.keywords):
        return []
    if not (op.is_elementwise or is_loss) or op.name in _SINGULAR_AT_ONE or len(values) != len(culprit.operands):
        return []
    if op.name in ("atan2", "hypot") and values == [0, 0]:
        return through_helper(source, op, helpers.AWAY_FROM_ORIGIN)
    if culprit.phase == "forward" or _gives_a_non_finite_result(op, values, is_loss):
        return through_helper(source, op, helpers.WHERE_FINITE)
    return []


def _gives_a_non_finite_result(op: Op, values: list[float], is_loss: bool) -> bool:
    """Whether a NaN or an infinity among these operands shows in the result, as it does not in `1 / inf`."""
    if any(map(math.isnan, values)):
        return True
    has_an_infinity = any(map(math.isinf, values))
    divides_an_infinity = op.name == "div" and bool(values) and math.isinf(values[0])
    if has_an_infinity and (op.name in ("mul", "square") or is_loss or divides_an_infinity):
        return True
    exponent = number_in(op.operands[-1])
    return has_an_infinity and op.name == "pow" and exponent is not None and exponent > 0


def by_masked_scores(source: Source, op: Op, culprit: Culprit, twice: bool) -> list[Edit]:
    """No gradient into scores of `-inf`. A row of only those gives a NaN, and in any other row it is already zero."""
    if op.name not in ("softmax", "log_softmax", "logsumexp") or twice or op.in_place or len(op.operands) > 2:
        return []
    if not culprit.operands or culprit.operands[0] not in ("-inf", "holds -inf"):
        return []
    scores = Operand.at(source, op.operands[0], "scores")
    gate = where(scores.fill("{}.isneginf()"), [scores.again, ".detach()"], [scores.again])
    return around_operand(source, op, 0, gate)


def by_rows(source: Source, op: Op, culprit: Culprit) -> list[Edit]:
    """Keep rows with a NaN out of a matrix product.

    Its weight gradient sums over the rows, so one NaN row spoils it even if that is discarded.
    """
    if op.name not in ("linear", "matmul", "mm", "bmm") or op.keywords or op.in_place or len(culprit.operands) < 2:
        return []
    if op.name != "linear" and len(op.operands) != 2:
        return []
    others_are_bad = any("nan" in operand or "inf" in operand for operand in culprit.operands[1:])
    if not _holds_nan(culprit) or others_are_bad:
        return []
    return through_helper(source, op, helpers.AROUND_NAN_ROWS)


def by_points(source: Source, op: Op, culprit: Culprit) -> list[Edit]:
    """No gradient through the non-finite points of a `grid_sample` that pads with zeros.

    With any other padding, an infinite coordinate reads the border, and the image is owed that gradient.
    """
    if op.name != "grid_sample" or len(op.operands) != 2 or len(culprit.operands) < 2:
        return []
    padding = [ast.unparse(keyword.value) for keyword in op.keywords if keyword.arg == "padding_mode"]
    image_is_bad, grid_is_bad = (operand.startswith("holds") for operand in culprit.operands[:2])
    if padding not in ([], ["'zeros'"]) or image_is_bad or not grid_is_bad:
        return []
    return through_helper(source, op, helpers.AROUND_BAD_POINTS)


def around_a_module(source: Source, call: ast.Call, culprit: Culprit) -> list[Edit]:
    """A guard around `self.layer(x)`, where the culprit is inside one of torch's modules."""
    if call.keywords or any(isinstance(argument, ast.Starred) for argument in call.args):
        return []
    op = Op(call, culprit.op or "", "function", call.args)
    layers = _layers(source, source.assigned_to_self(call.func))
    if culprit.op in _LOSSES and len(layers) == 1 and layers[0].endswith("Loss"):
        return by_the_result(source, op, culprit)
    works_by_row = _work_by_row(layers) and not _may_gain_layers(source, call.func)
    if works_by_row and len(call.args) == 1 and _holds_nan(culprit):
        return through_helper(source, op, helpers.AROUND_NAN_ROWS)
    return []


def _work_by_row(layers: list[str]) -> bool:
    """Whether these layers keep rows apart, and the first spreads a NaN over its whole row."""
    return bool(layers) and layers[0] in _MIXING_LAYERS and {*layers} <= {*_MIXING_LAYERS, *_ELEMENTWISE_LAYERS}


def _may_gain_layers(source: Source, module: ast.expr) -> bool:
    """Whether the file adds to this module after making it, as by `self.layers.append(...)`."""
    calls = (f"{ast.unparse(module)}.{method}(" for method in ("append", "extend", "insert", "add_module"))
    return any(call.encode() in source.text for call in calls)


def _layers(source: Source, module: ast.expr | None) -> list[str]:
    """The class names in a `torch.nn` module or `Sequential`; empty text for what is not known."""
    path = source.import_path(module.func) if isinstance(module, ast.Call) else None
    if not isinstance(module, ast.Call) or not path or not path.startswith("torch.nn."):
        return [""]
    name = path.removeprefix("torch.nn.")
    if name == "Sequential":
        return [layer for child in module.args for layer in _layers(source, child)]
    arguments = (*module.args, *(keyword.value for keyword in module.keywords))
    spans_rows = name.endswith("Norm") and any(isinstance(argument, ast.Tuple | ast.List) for argument in arguments)
    return ["" if spans_rows else name]


def _domain_of(op: Op, values: list[float]) -> _Domain | None:
    """The domain of the op's first operand; None if it is not known, or has no limits."""
    if not op.is_elementwise or len(values) != len(op.operands):
        return None
    if op.name != "pow":
        return _DOMAINS.get(op.name)
    exponent = number_in(op.operands[1])
    if exponent is None:
        return None
    if exponent % 1:
        return _POSITIVE
    return _NONZERO if exponent < 0 else None


def _holds_nan(culprit: Culprit) -> bool:
    """Whether the op's first operand had a NaN."""
    return culprit.operands[:1] in (("nan",), ("holds nan",))


def _values(culprit: Culprit) -> list[float]:
    """The operands at the first bad element; empty unless all are real numbers."""
    try:
        return [float(operand) for operand in culprit.operands]
    except ValueError:
        return []
