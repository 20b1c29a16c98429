"""A forward kernel, a backward kernel and a twin, as one differentiable op that torch can trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from gradguard._torch import inside_func_transform
from gradguard.ops import backends
from gradguard.ops.checks import require_one_device, wrong_shape

_LIBRARY = torch.library.Library("gradguard", "FRAGMENT")


def define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers `torch.ops.gradguard.<name>`, which dispatch modes and the compiler see as a single op."""
    _LIBRARY.define(name + signature)
    _LIBRARY.impl(name, kernel, "CPU")
    if backends.cuda is not None:
        _LIBRARY.impl(name, kernel, "CUDA")
    torch.library.register_fake(f"gradguard::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.gradguard, name).default


def differentiate(op: Any, backward: Callable[..., Any], save: Callable[..., None]) -> None:
    """Give an op of `define` its backward formula. `save` keeps what that needs of the forward call."""
    torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)


def kernels_serve(*tensors: Tensor) -> bool:
    """Whether our kernels can take these tensors.

    The twin is for the rest: other devices, subclasses, torch.func transforms and forward-mode tangents.
    """
    if inside_func_transform():
        return False
    for tensor in tensors:
        plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
        if not plain or not backends.serves(tensor) or unpack_dual(tensor).tangent is not None:
            return False
    return True


class FusedOp:
    """An op of `floats` (float32 or float64 tensors), then `integers` (tensors without gradients), then options.

    `shape`, `twin` and `run` all take those arguments. `shape` checks them and gives the shape of the result.
    `run` launches the kernel on contiguous tensors, and gets `(cotangent, outputs)` first. With no cotangent it fills
    the one output with the result; with one it fills a gradient for each of `floats`, unless that output is None.
    """

    def __init__(
        self,
        name: str,
        *,
        floats: Sequence[str],
        integers: Sequence[str] = (),
        options: str,
        shape: Callable[..., tuple[int, ...]],
        run: Callable[..., None],
        twin: Callable[..., Tensor],
    ) -> None:
        self.twin = twin
        self._name = name
        self._shape = shape
        self._run = run
        self._tensor_names = (*floats, *integers)
        self._float_count = len(floats)
        self._tensor_count = len(self._tensor_names)

        arguments = ", ".join([*(f"Tensor {tensor_name}" for tensor_name in self._tensor_names), options])
        gradients = ", ".join(["Tensor"] * len(floats))
        self.forward_op = define(name, f"({arguments}) -> Tensor", self._forward, partial(self._forward, fake=True))
        self.backward_op = define(
            f"{name}_backward",
            f"(Tensor cotangent, bool[] needed, {arguments}) -> ({gradients})",
            self._backward,
            partial(self._backward, fake=True),
        )
        differentiate(self.forward_op, self._gradients, self._save)

    def __call__(self, *arguments: Any) -> Tensor:
        if kernels_serve(*arguments[: self._tensor_count]):
            return self.forward_op(*arguments)
        return self.twin(*arguments)

    def _forward(self, *arguments: Any, fake: bool = False) -> Tensor:
        """The forward op. With `fake`, as when it is traced, it only allocates the result."""
        result = arguments[0].new_empty(self._shape(*arguments))
        if not fake and result.numel():
            self._run(None, [result], *self._for_kernel(arguments))
        return result

    def _backward(self, cotangent: Tensor, needed: list[bool], *arguments: Any, fake: bool = False) -> Any:
        """The backward op. An op cannot return None, so a gradient that is not needed comes back empty."""
        first = arguments[0]
        shape = self._shape(*arguments)
        if cotangent.shape != shape:
            raise wrong_shape(self._name, "a cotangent", shape, cotangent)
        if cotangent.dtype != first.dtype or cotangent.device != first.device:
            raise TypeError(f"{self._name} expects a {first.type()} cotangent, got {cotangent.type()}")

        # For an empty cotangent no kernel runs, and so none fills the gradients.
        allocate = first.new_empty if fake or cotangent.numel() else first.new_zeros
        gradients = [allocate(arguments[index].shape if needed[index] else 0) for index in range(self._float_count)]
        if not fake and cotangent.numel():
            outputs = [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]
            self._run(cotangent.contiguous(), outputs, *self._for_kernel(arguments))
        return gradients[0] if self._float_count == 1 else tuple(gradients)

    def _for_kernel(self, arguments: Sequence[Any]) -> list[Any]:
        """Make the tensors contiguous, and check again what memory safety rests on: anyone can call a registered op."""
        tensors = arguments[: self._tensor_count]
        dtype = arguments[0].dtype
        are_mixed = any(tensor.dtype != dtype for tensor in tensors[1 : self._float_count])
        if dtype not in (torch.float32, torch.float64) or are_mixed:
            found = [tensor.dtype for tensor in tensors]
            raise TypeError(f"{self._name} expects all float32 or all float64, got {found}")
        if self._tensor_count > 1:
            require_one_device(self._name, **dict(zip(self._tensor_names, tensors, strict=True)))
        return [*(tensor.contiguous() for tensor in tensors), *arguments[self._tensor_count :]]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[: self._tensor_count])
        ctx.options = inputs[self._tensor_count :]

    def _gradients(self, ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        """The backward formula: the kernel, or the twin's where the gradients are transformed or differentiated."""
        arguments = (*ctx.saved_tensors, *ctx.options)
        needed = ctx.needs_input_grad[: self._float_count]
        if torch.is_grad_enabled() or inside_func_transform() or unpack_dual(cotangent).tangent is not None:
            gradients = self._twin_gradients(cotangent, needed, arguments)
        else:
            found = self.backward_op(cotangent, needed, *arguments)
            gradients = [found] if self._float_count == 1 else found
        kept = [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]
        return (*kept, *[None] * (len(arguments) - self._float_count))

    def _twin_gradients(self, cotangent: Tensor, needed: Sequence[bool], arguments: Sequence[Any]) -> list[Any]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep these derivatives partial when one argument was computed from another.
            floats = [tensor.view_as(tensor) for tensor in arguments[: self._float_count]]
            result = self.twin(*floats, *arguments[self._float_count :])
        wanted = [tensor for tensor, flag in zip(floats, needed, strict=True) if flag]
        found = iter(torch.autograd.grad(result, wanted, cotangent, create_graph=create_graph))
        return [next(found) if flag else None for flag in needed]
