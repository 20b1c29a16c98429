"""A `where` whose branch not taken contributes nothing to any gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from gradguard.ops import backends, checks
from gradguard.ops.fused import define, differentiate, kernels_serve

Constant = Tensor | float
Branch = Constant | Callable[..., Constant]

_NATIVE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def where(condition: Tensor, on_true: Branch, on_false: Branch, *inputs: Tensor) -> Tensor:
    """`on_true(*inputs)` where `condition` holds, and `on_false(*inputs)` elsewhere.

    `torch.where(x != 0, x.sin() / x, 1)` has a NaN gradient at 0: the branch not taken gets a zero cotangent, and
    multiplies it by an infinite slope. `where(x != 0, lambda x: x.sin() / x, 1, x)` drops that product instead.

    Args:
        condition: a bool tensor that broadcasts with the inputs.
        on_true, on_false: each a constant, or an *elementwise* function of all the inputs, which runs on every element.
        inputs: every differentiable tensor that a branch uses. One captured by a closure is not protected.
    """
    _check(condition, on_true, on_false, inputs)
    # The compiler fuses the twin's selects into the branches, which no separate kernel can match.
    if torch.compiler.is_compiling() or not _native(condition, *inputs):
        return where_in_torch(condition, on_true, on_false, *inputs)
    forks = [_fork(condition, source) for source in inputs]
    taken = _evaluated(on_true, [fork[0] for fork in forks])
    return _select(condition, taken, _evaluated(on_false, [fork[1] for fork in forks]))


def where_in_torch(condition: Tensor, on_true: Branch, on_false: Branch, *inputs: Tensor) -> Tensor:
    """The pure-torch twin of `where`."""

    def evaluated(branch: Branch, taken: Tensor) -> Constant:
        if not callable(branch):
            return branch
        # The same values, but with no way back for a gradient where the branch is not taken.
        return branch(*(torch.where(taken, source, source.detach()) for source in inputs))

    return torch.where(condition, evaluated(on_true, condition), evaluated(on_false, ~condition))


class _Fork(torch.autograd.Function):
    """A view of an input for each branch, at no cost. Backward takes each element from the branch that was taken.

    The views are broadcast against the condition, so that this choice comes before any sum over elements.
    """

    @staticmethod
    def forward(ctx: Any, condition: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(condition)
        shape = _broadcast_shape(condition, source)
        return source.expand(shape), source.expand(shape)

    @staticmethod
    def backward(ctx: Any, from_true: Tensor | None, from_false: Tensor | None) -> tuple[None, Tensor | None]:
        if from_true is None and from_false is None:
            return None, None
        choices = (0 if cotangent is None else cotangent for cotangent in (from_true, from_false))
        return None, _select(*ctx.saved_tensors, *choices)  # autograd sums it down to the source's shape


def _fork(condition: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """An input's view for the true branch, and that for the false one."""
    if source.requires_grad and torch.is_grad_enabled():
        return _Fork.apply(condition, source)
    # Broadcast all the same: a scalar promotes differently, and the result's dtype must not depend on grad mode.
    view = source.expand(_broadcast_shape(condition, source))
    return view, view


def _native(condition: Tensor, *tensors: Tensor) -> bool:
    """Whether the kernels can take these tensors."""
    return all(tensor.device == condition.device for tensor in tensors) and kernels_serve(condition, *tensors)


def _evaluated(branch: Branch, inputs: Sequence[Tensor]) -> Constant:
    return branch(*inputs) if callable(branch) else branch


def _broadcast_shape(*tensors: Tensor) -> tuple[int, ...]:
    """The shape that they broadcast to. By hand, since `torch.broadcast_shapes` is slow and imports sympy."""
    columns = list(zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1))
    sizes = [next((size for size in column if size != 1), 1) for column in columns]
    if any(size != 1 and size != full for column, full in zip(columns, sizes, strict=True) for size in column):
        raise ValueError(f"where expects shapes that broadcast, got {[tuple(tensor.shape) for tensor in tensors]}")
    return tuple(reversed(sizes))


def _check(condition: Tensor, on_true: Branch, on_false: Branch, inputs: Sequence[Tensor]) -> None:
    checks.require_tensor("where", "condition", condition)
    if condition.dtype != torch.bool:
        raise TypeError(f"where expects a bool condition, got {condition.dtype}")
    for branch in (on_true, on_false):
        if not callable(branch) and not isinstance(branch, (Tensor, int, float, complex)):
            raise TypeError(f"where expects a branch to be a number, tensor or function, got {type(branch).__name__}")
    for source in inputs:
        checks.require_tensor("where", "each input", source)
        if source.dim() > 0 or not source.is_cpu:  # torch lets a CPU scalar meet any device
            checks.require_one_device("where", condition=condition, input=source)
    _broadcast_shape(condition, *inputs)


def _select(condition: Tensor, on_true: Any, on_false: Any) -> Tensor:
    """`torch.where`, by the kernel where there is one."""
    tensors = [choice for choice in (on_true, on_false) if isinstance(choice, Tensor)]
    dtype = torch.result_type(on_true, on_false)
    if dtype not in _NATIVE_DTYPES or not _native(condition, *tensors):
        return torch.where(condition, on_true, on_false)
    choices = (
        checks.cast(choice, dtype) if isinstance(choice, Tensor) else condition.new_full((), choice, dtype=dtype)
        for choice in (on_true, on_false)
    )
    shape = _broadcast_shape(condition, *tensors)
    operands = (tensor if tensor.shape == shape else tensor.expand(shape) for tensor in (condition, *choices))
    return SELECT(*operands)


def _output_for(condition: Tensor, *sources: Tensor) -> Tensor:
    """An empty result. It checks what memory safety rests on, since anyone can call a registered op."""
    dtype = sources[0].dtype
    shape = condition.shape
    device = condition.device
    alike = all(source.dtype == dtype and source.shape == shape and source.device == device for source in sources)
    if condition.dtype != torch.bool or dtype not in _NATIVE_DTYPES or not alike:
        found = [(tensor.type(), tuple(tensor.shape)) for tensor in (condition, *sources)]
        raise ValueError(f"a select expects a bool condition and floats of one dtype, shape and device, got {found}")
    return sources[0].new_empty(shape)


def _operand(source: Tensor) -> tuple[Tensor, int]:
    """A tensor as the kernel reads it: contiguous with a step of 1, or one broadcast value with a step of 0."""
    return (source.contiguous(), 1) if any(source.stride()) else (source, 0)


def _run_select(condition: Tensor, on_true: Tensor, on_false: Tensor) -> Tensor:
    result = _output_for(condition, on_true, on_false)
    condition = condition.contiguous()
    on_true, true_step = _operand(on_true)
    on_false, false_step = _operand(on_false)
    arrays = backends.addresses(condition, on_true, on_false, result)
    backends.launch("select", result.device, result.itemsize, result.numel(), (true_step, false_step), arrays)
    return result


def _split_outputs(condition: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    return _output_for(condition, source), source.new_empty(source.shape)


def _run_split(condition: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The source where the condition holds, and the source elsewhere, each with zeros for the rest."""
    results = _split_outputs(condition, source)
    condition = condition.contiguous()
    source, step = _operand(source)
    arrays = backends.addresses(condition, source, *results)
    backends.launch("split", source.device, source.itemsize, source.numel(), step, arrays)
    return results


def _save_condition(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[0])


def _select_gradients(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
    """Give each branch the cotangent where it was taken.

    Each fork masks again, but without this a tensor captured by a branch would get a wrong gradient.
    """
    (condition,) = ctx.saved_tensors
    _, true_needed, false_needed = ctx.needs_input_grad
    if true_needed and false_needed and kernels_serve(cotangent):
        to_true, to_false = SPLIT(condition, cotangent)
        return None, to_true, to_false
    return (
        None,
        _select(condition, cotangent, 0) if true_needed else None,
        _select(condition, 0, cotangent) if false_needed else None,
    )


def _split_gradients(ctx: Any, from_true: Tensor, from_false: Tensor) -> tuple[None, Tensor]:
    return None, _select(ctx.saved_tensors[0], from_true, from_false)


SELECT = define("select", "(Tensor condition, Tensor on_true, Tensor on_false) -> Tensor", _run_select, _output_for)
SPLIT = define("split", "(Tensor condition, Tensor source) -> (Tensor, Tensor)", _run_split, _split_outputs)
differentiate(SELECT, _select_gradients, _save_condition)
differentiate(SPLIT, _split_gradients, _save_condition)
