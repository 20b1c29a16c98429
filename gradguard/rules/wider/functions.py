"""Look inside an `autograd.Function`, where a quantizer rounds and a straight-through gradient compares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gradguard import _torch
from gradguard.diagnosis.interception import Adapter, Interceptor
from gradguard.rules.wider.op_call import OpCall
from gradguard.tensors import floats_in

Function = Callable[..., Any]


def opened(op: OpCall, adapter: Adapter, for_backward: Callable[[Function], Function]) -> OpCall:
    """The same call, with each call in its `forward` and its `backward` given to the adapter."""

    def inside(code: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            with _Inside(adapter):
                return code(*args, **kwargs)

        return run

    def apply(*args: Any, **kwargs: Any) -> Any:
        result = inside(op.function)(*args, **kwargs)
        nodes = {output.grad_fn for output in floats_in(result) if output.grad_fn is not None}
        for node in filter(_torch.is_python_node, nodes):
            _torch.wrap_backward(node, lambda backward: for_backward(inside(backward)))
        return result

    return OpCall(op.name, apply, op.args, op.kwargs)


class _Inside(Interceptor):
    """Hands the calls inside a Function to the adapter.

    It leaves `dtype` to tell a tensor's real type, since a Function may hand its memory to a kernel.
    """

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(self, frozenset())
        self.adapter = self
        self._outer = adapter

    def adapted(self, op: str | None, function: Function) -> Function:
        descriptor = getattr(function, "__self__", None)
        reads_the_type = getattr(descriptor, "__name__", None) == "dtype"
        return function if reads_the_type else self._outer.adapted(op, function)

    def as_now(self, recompute: Callable[..., None]) -> Callable[..., None]:
        return recompute

    def call(self, *args: Any) -> NoReturn:
        raise AssertionError("it asks for no op, and reroutes nothing")

    backward = give_up = see_script = call
