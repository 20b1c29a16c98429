"""Whether an op failed at a singular point, or only because a value did not fit its type."""

from __future__ import annotations

import torch
from torch import Tensor

from gradguard.diagnosis.invocation import Invocation
from gradguard.records.incident import Fault

_QUOTIENTS = frozenset({"div", "divide", "true_divide", "reciprocal", "rsqrt", "pow", "float_power"})
_LOGARITHMS = frozenset({"log", "log2", "log10"})
_BOUNDED_DOMAINS = _LOGARITHMS | {"log1p", "sqrt", "acos", "asin", "acosh", "atanh", "logit", "xlogy", "erfinv"}
_WITHOUT_POLES = frozenset(
    {"exp", "exp2", "expm1", "sinh", "cosh", "add", "sub", "rsub", "mul", "multiply", "square", "addcmul"}
    | {"sum", "mean", "cumsum", "prod", "cumprod", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
    | {"linear", "bilinear", "matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "einsum"}
    | {f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3)}
    | {"to", "type", "type_as", "half", "bfloat16", "float"}
)
_NORMS = frozenset({"norm", "linalg_norm", "linalg_vector_norm", "dist", "cdist"})


@torch.no_grad()
def fault_in_value(invocation: Invocation, result: Tensor) -> Fault:
    """Why a call's result is not finite. Empty if it only passed a bad value on, or its code is unknown."""
    name = invocation.site.op.rstrip("_")
    operands = invocation.inputs
    if name.endswith(".apply") or any(bad.has_nan for bad in invocation.bad_inputs):
        return ""
    if invocation.bad_inputs:
        return "singular" if result.isnan().any() else ""  # such as a softmax of nothing but -inf
    if invocation.bad_literals or not operands:
        return ""
    if not all(operand.numel() for operand in operands):
        return "empty"
    if name in _QUOTIENTS:
        return "singular" if _meets_a_pole(invocation, result) else "overflow"
    if name in _BOUNDED_DOMAINS:
        return "singular"
    if name in _WITHOUT_POLES or name in _NORMS:
        return "overflow"
    # Of any other op, guess: it has overflowed if the square of an operand would.
    largest = max(operand.abs().max().item() for operand in operands)
    return "overflow" if largest > torch.finfo(result.dtype).max ** 0.5 else "singular"


def fault_in_slope(op: str) -> Fault:
    """Why a call's gradient is not finite, although its operands and result were.

    At a quotient's or logarithm's pole the result would not be finite, so theirs has overflowed.
    """
    name = op.rstrip("_")
    if name.endswith(".apply"):
        return ""
    is_smooth = name in _WITHOUT_POLES or name in _LOGARITHMS or name in _QUOTIENTS - {"pow", "float_power"}
    return "overflow" if is_smooth else "singular"


def _meets_a_pole(invocation: Invocation, result: Tensor) -> bool:
    """Whether a quotient or a power has given a NaN, or an infinity where an operand is zero."""
    arguments = (*invocation.args, *invocation.kwargs.values())
    operands = [value for value in arguments if isinstance(value, Tensor | int | float)]
    zeros = [torch.as_tensor(operand == 0, device=result.device) for operand in operands]
    try:
        return bool(result.isnan().any()) or any(bool((is_zero & result.isinf()).any()) for is_zero in zeros)
    except RuntimeError:  # an edit through a view, whose result is the whole base
        return any(bool(is_zero.any()) for is_zero in zeros)
