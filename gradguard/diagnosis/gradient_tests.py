"""Hear the user's code test its own gradients, as it must before it can clean or drop a NaN.

A step that does so may be finite as written, so a swap must not mend its gradients before the test has seen them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from gradguard._torch import BackwardCall
from gradguard.diagnosis.choices import READS
from gradguard.diagnosis.interception import Interceptor, op_of, reads_a_gradient
from gradguard.diagnosis.operations import family, only_copies_a_shape
from gradguard.diagnosis.orderings import PREDICATES, RANKINGS
from gradguard.diagnosis.python_reads import Fate, fate_of_this_result
from gradguard.diagnosis.sites import call_site
from gradguard.records.incident import Site
from gradguard.tensors import flattened, is_dense

_HIDE_A_NAN = RANKINGS | family("nan_to_num nansum nanmean sign sgn foreach_sign fmin fmax heaviside")


class GradientTests:
    """Follows what is computed from gradients. Until it is shown one, it need hear no call."""

    def __init__(self) -> None:
        self._is_a_gradient: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()
        """For each memory, whether its values come of a gradient."""
        self._interceptor: ref[Interceptor] | None = None
        self.has_a_gradient = False
        """Whether the step's code has been handed one."""
        self.follows_a_mend = False
        """Whether a swap has mended a backward pass already."""
        self.on_test: Callable[[Site], object] | None = None
        """Told of the site of each test."""

    def listen_to(self, interceptor: Interceptor) -> None:
        """Follow each `grad` that the step reads under this interceptor."""
        self._interceptor = ref(interceptor)  # weakly, since it refers to this in turn
        interceptor.see_gradient = self.follow
        if self.has_a_gradient:
            interceptor.hear_all()

    def follow(self, gradients: Any) -> None:
        """Mark these as gradients, and hear every call from now on."""
        self.has_a_gradient = True
        if interceptor := self._interceptor and self._interceptor():
            interceptor.hear_all()
        self._mark(_tensors_in(gradients), True)

    def see(self, op: str, arguments: Any, results: Any, in_backward: bool = False) -> None:
        """Report a call that has run if it tests a gradient, and mark what it has computed from one."""
        if only_copies_a_shape(op):
            self._mark(_tensors_in(results), False)
            return
        gradients = [operand for operand in _tensors_in(arguments) if self._comes_of_a_gradient(operand, in_backward)]
        outputs = _tensors_in(arguments)[:1] if op == "setitem" else _tensors_in(results)
        if gradients and self.on_test and _is_a_test(op.strip("_"), gradients, outputs):
            self.on_test(call_site(op))
        if gradients or in_backward:
            self._mark(outputs, bool(gradients))

    def _mark(self, tensors: list[Tensor], is_a_gradient: bool) -> None:
        for tensor in tensors:
            if is_dense(tensor):
                self._is_a_gradient[tensor.untyped_storage()] = is_a_gradient

    def _comes_of_a_gradient(self, tensor: Tensor, in_backward: bool) -> bool:
        """Whether a tensor is a gradient, or was computed from one.

        Some must be guessed: the engine hands gradients to hooks unheard, and a sparse or sharded one has no memory to
        know it by.
        """
        if tensor.requires_grad and tensor.is_leaf:  # a weight, even if SAM has just added a gradient to it
            return False
        may_be_one = _is_inexact(tensor) and (not tensor.requires_grad or (in_backward and torch.is_grad_enabled()))
        if not is_dense(tensor):
            return may_be_one
        return self._is_a_gradient.get(tensor.untyped_storage(), in_backward and may_be_one)


def _is_a_test(op: str, gradients: list[Tensor], outputs: list[Tensor]) -> bool:
    """Whether a call lets the step find or remove a NaN in `gradients`, its operands that come of gradients."""
    if not any(map(_is_inexact, gradients)):
        return False
    if op in READS or op == "item":
        return fate_of_this_result() is Fate.DECIDES
    is_chosen_by_an_answer = not all(map(_is_inexact, gradients))  # as in `where(grad.isnan(), 0, grad)`
    if op in _HIDE_A_NAN or is_chosen_by_an_answer:
        return True
    if all(map(_is_inexact, outputs)):
        return False
    # A comparison that is merely kept is a statistic, such as the share of zeros.
    worst_harmless_fate = Fate.SHOWN if op in PREDICATES else Fate.STORED
    return fate_of_this_result() > worst_harmless_fate


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in flattened(values) if isinstance(value, Tensor)]


class HookCalls(TorchFunctionMode):
    """Around a backward pass: shows `tests` the calls of the user's hooks and `autograd.Function`s."""

    def __init__(self, tests: GradientTests, interceptor: Interceptor) -> None:
        super().__init__()
        self._tests = tests
        self._interceptor = interceptor
        self.error: Exception | None = None
        """One of its own, which must not end the user's pass."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs) if kwargs else function(*args)
        if not (_is_the_guards(sys._getframe(1)) or self._interceptor.recomputing):
            try:
                self._see(function, (args, kwargs), result)
            except Exception as error:
                self.error = error
        return result

    def _see(self, function: Any, arguments: Any, result: Any) -> None:
        if reads_a_gradient(function):
            self._tests.follow(result)
            return
        op = "item" if function is Tensor.item else op_of(function)
        if op:
            self._tests.see(op, arguments, result, in_backward=True)


def _is_the_guards(frame: FrameType | None) -> bool:
    """Whether the guard has made this call, and not a hook of the user's.

    A built-in hook, such as `torch.nan_to_num` itself, has no frame between it and the start of the pass.
    """
    while frame is not None and (name := str(frame.f_globals.get("__name__"))).startswith("torch"):
        frame = frame.f_back
    return frame is not None and name.startswith("gradguard.") and frame.f_code is not BackwardCall.run.__code__
