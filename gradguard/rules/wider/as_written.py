"""What a model's own type decides on healthy steps too, and a wider type must therefore leave as it is.

Some of torch's ops take an epsilon from the type, and an eigenvector's sign differs from type to type. A mask such as
-1e9 swallows the scores that it is added to, so a row that it hides whole attends to everything alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradguard.rules.wider.op_call import OpCall
from gradguard.tensors import is_dense_float, mapped

_LEAST_MASK = 9984.0
"""1e4, as bfloat16 rounds it."""
_DWARFS = 16
"""A mask swallows a score if it is this many times as large."""
_SUMS = frozenset({"add", "radd", "sub", "rsub"})
_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})

Nominal = Callable[[Tensor], torch.dtype]


def with_own_epsilon(op: OpCall, nominal: Nominal) -> OpCall:
    """The call, with the epsilon or cutoff spelled out that torch would take from the first operand's nominal type."""
    name = op.name.removeprefix("linalg_")
    first = op.operands[0]
    if name == "rms_norm":
        return _with_default(op, 3, "eps", torch.finfo(torch.promote_types(nominal(first), torch.float32)).eps)
    if name not in ("pinv", "lstsq"):
        return op
    cutoff = torch.finfo(nominal(first)).eps * max(first.shape[-2:])
    if name == "lstsq":
        return _with_default(op, 2, "rcond", cutoff)
    has_a_cutoff = len(op.args) > 1 or any(op.kwargs.get(keyword) is not None for keyword in ("rcond", "atol", "rtol"))
    return op if has_a_cutoff else op.with_arguments(op.args, op.kwargs | {"rtol": cutoff})


def _with_default(op: OpCall, position: int, name: str, value: float) -> OpCall:
    """The call with this value for one argument, unless it has been given one by position or by name."""
    if len(op.args) > position:
        if op.args[position] is not None:
            return op
        args = (*op.args[:position], value, *op.args[position + 1 :])
        return op.with_arguments(args, op.kwargs)
    if op.kwargs.get(name) is not None:
        return op
    return op.with_arguments(op.args, op.kwargs | {name: value})


@torch.no_grad()
def swallowed_by_a_mask(op: OpCall) -> Tensor | None:
    """The elements of a sum that must round as written. Ask before it runs."""
    name = op.name.rstrip("_")
    if not (name in _SUMS or name == "baddbmm") or any(operand.is_complex() for operand in op.operands):
        return None
    if name == "baddbmm":
        return _masking_elements(op.operands[0])
    if len(op.operands) < 2:
        return None
    first, second = op.operands[:2]
    found = None
    for term, other in (first, second), (second, first):
        is_a_mask = _masking_elements(term)
        if is_a_mask is not None:
            swallows = is_a_mask & (term.abs() > _DWARFS * other.abs())
            found = swallows if found is None else found | swallows
    return found


def _masking_elements(term: Tensor) -> Tensor | None:
    """Where a term is a huge constant, or a hugely negative score that has been masked before. None if nowhere."""
    if not term.numel():
        return None
    least, most = term.aminmax()
    if least > -_LEAST_MASK and (term.requires_grad or most < _LEAST_MASK):
        return None
    return term <= -_LEAST_MASK if term.requires_grad else term.abs() >= _LEAST_MASK


def with_hidden_rows_lowered(op: OpCall, nominal: Nominal) -> OpCall:
    """A call of fused attention, with each row that its mask hides whole so low that the wide sum rounds as written.

    It adds its mask inside the kernel, where `swallowed_by_a_mask` cannot see the sum.
    """
    if op.name not in _ATTENTION:
        return op
    written = torch.finfo(torch.promote_types(nominal(op.operands[0]), torch.float32))  # in which its kernels add

    def lowered(mask: Any) -> Any:
        if not is_dense_float(mask) or not mask.numel() or not mask.dim():
            return mask
        highest = mask.detach().amax(-1, keepdim=True)
        is_hidden = (highest <= -_LEAST_MASK) & (highest >= written.min)
        if not is_hidden.any():
            return mask
        precision_gained = written.eps / torch.finfo(mask.dtype).eps
        return mask.where(~is_hidden, mask - highest + highest * precision_gained)

    return op.with_arguments((*op.args[:3], *mapped(lowered, op.args[3:])), mapped(lowered, op.kwargs))


def with_signs_as_written(op: OpCall, result: Any, written: Any) -> Any:
    """A decomposition's vectors, each turned to point the way that it does in its own type."""
    name = op.name.removeprefix("linalg_")
    if name not in ("eigh", "svd") or op.target is not None:
        return result
    if not isinstance(written, tuple) or not result[0].numel():
        return result
    if name == "eigh":
        values, vectors = result
        return type(result)((values, vectors * _turns(vectors, written[1])))
    left, values, right = result
    is_transposed = op.name == "linalg_svd"
    left_turns = _turns(left, written[0])
    right_turns = _turns(right.mH, written[2].mH) if is_transposed else _turns(right, written[2])
    pairs = values.shape[-1]
    right_turns[..., :pairs] = left_turns[..., :pairs]  # each pair turns together, or the product would change
    if is_transposed:
        right_turns = right_turns.mH
    return type(result)((left * left_turns, values, right * right_turns))


@torch.no_grad()
def _turns(columns: Tensor, written: Tensor) -> Tensor:
    """For each column, the sign or phase that makes it point as the written one does. 1 where that is unknown."""
    agreement = (columns.conj() * written).sum(-2, keepdim=True).sgn()
    return agreement.where(agreement.isfinite() & (agreement != 0), 1)
