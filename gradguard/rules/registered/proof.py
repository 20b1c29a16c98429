"""The proof that one call needs its replacement, and may have it. Both functions are tried on copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradguard.ops import all_finite
from gradguard.records.reasons import Reason
from gradguard.rules.registered.registry import Target
from gradguard.rules.registered.unmarked import unmarked
from gradguard.state.random_streams import RandomStreams
from gradguard.tensors import Noise, flattened, floats_in, is_dense, is_dense_float, mapped

_ULPS = 256
_ULPS_IN_HALF = 4

_UNUSABLE = "the replacement of {target} could not be used"
_NOT_FINITE = Reason("replacement_not_finite", _UNUSABLE + ": its gradient is not finite either")
_DIFFERS = Reason("replacement_differs", _UNUSABLE + ": it does not reproduce the finite outputs")
_RAISED = Reason("replacement_raised", _UNUSABLE + ": {error}")


class _Disproven(Exception):
    """The call needs a replacement, and the registered one will not do."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


def refusal_for(target: Target, error: Exception) -> Reason:
    """Why the replacement is not used, after its trial has raised this error."""
    if isinstance(error, _Disproven):
        return error.reason.format(target=target.path)
    return _RAISED.format(target=target.path, error=error)


def proven_need(
    target: Target, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Tensor] | None:
    """The target's outputs and its bad gradient's mask, if this call needs the replacement and may have it.

    None if the call is to stay the target's. Raises if the replacement fails its trial: see `refusal_for`.
    """
    operands = floats_in((args, kwargs))
    if not any(operand.requires_grad for operand in operands):
        return None
    if not all_finite(operands) and any(operand.isnan().any() for operand in operands):
        return None  # the fault is upstream, and a replacement might hide it
    expected, bad = _tried(target.original, model, args, kwargs)
    if bad is None:
        return None
    outputs, still_bad = _tried(target.replacement, model, args, kwargs)
    if still_bad is not None:
        raise _Disproven(_NOT_FINITE)
    if not _reproduces(outputs, expected):
        raise _Disproven(_DIFFERS)
    return expected, bad


def _tried(
    function: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Tensor | None]:
    """The outputs on copies of the operands, and the mask of a gradient that is not finite. Leaves no trace."""
    leaves: list[Tensor] = []

    def copied(value: Any) -> Any:
        if not is_dense(value):
            return value
        leaf = value.detach().requires_grad_(value.requires_grad)
        if leaf.requires_grad:
            leaves.append(leaf)
        return leaf.clone()  # which the function may edit in place

    streams = RandomStreams({operand.device for operand in floats_in((args, kwargs)) if not operand.is_cpu}, ())
    try:
        # Hooks of its own keep the trial out of a checkpoint's count of saved tensors.
        with unmarked(model), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            args, kwargs = mapped(copied, (args, kwargs))
            result = function(*args, **kwargs)
            moving = [output for output in floats_in(result) if output.requires_grad]
            seeds = [Noise().signed_like(output.detach()) for output in moving]
            gradients = torch.autograd.grad(moving, leaves, seeds, allow_unused=True) if moving else ()
    finally:
        streams.restore()

    bad_gradients = (gradient for gradient in gradients if gradient is not None and not all_finite(gradient))
    bad = next((~gradient.isfinite() for gradient in bad_gradients), None)
    outputs = [output.detach() if isinstance(output, Tensor) else output for output in flattened(result)]
    return outputs, bad


def _reproduces(outputs: list[Any], expected: list[Any]) -> bool:
    """Whether the replacement's outputs are the target's. With no finite output at all, nothing has been shown."""
    if len(outputs) != len(expected) or not any(output.isfinite().any() for output in floats_in(expected)):
        return False
    return all(_agrees(new, old) for new, old in zip(outputs, expected, strict=True))


def _agrees(new: Any, old: Any) -> bool:
    """Whether one output is the same. Floats need only be where `old` is finite, to rounding at each row's scale."""
    if not isinstance(old, Tensor):
        return bool(new == old)
    if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    if not is_dense_float(old) or not old.numel():
        return new.equal(old)
    finite = old.isfinite()
    scale = old.abs().masked_fill(~finite, 0).amax(-1, keepdim=True)
    ulps = _ULPS if old.dtype.itemsize > 2 else _ULPS_IN_HALF
    is_close = (new - old).abs() <= ulps * torch.finfo(old.dtype).eps * scale
    return bool(is_close[finite].all())
