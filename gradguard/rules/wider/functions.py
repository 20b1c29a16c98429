"""Look inside an `autograd.Function`, where a quantizer rounds and a straight-through gradient compares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gradguard import _torch
from gradguard.diagnosis.interception import Adapter, Interceptor
from gradguard.rules.wider.kinds import Op
from gradguard.tensors import floats_in

Function = Callable[..., Any]


def opened(op: Op, adapter: Adapter, for_backward: Callable[[Function], Function]) -> Op:
    """The same call, with each call in its `forward` and its `backward` given to the adapter."""

    def inside(code: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            with _Inside(adapter):
                return code(*args, **kwargs)

        return run

    def apply(*args: Any, **kwargs: Any) -> Any:
        result = inside(op.function)(*args, **kwargs)
        nodes = {each.grad_fn for each in floats_in(result) if each.grad_fn is not None}
        for node in filter(_torch.is_python_node, nodes):
            _torch.wrap_backward(node, lambda backward: for_backward(inside(backward)))
        return result

    return Op(op.name, apply, op.args, op.kwargs)


class _Inside(Interceptor):
    """It tells a tensor's real type, since a Function may hand its memory to a kernel."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(self, frozenset())
        self.adapter = self
        self._outer = adapter

    def adapted(self, op: str | None, function: Function) -> Function:
        is_of_the_type = getattr(getattr(function, "__self__", None), "__name__", None) == "dtype"
        return function if is_of_the_type else self._outer.adapted(op, function)

    def as_now(self, recompute: Callable[..., None]) -> Callable[..., None]:
        return recompute

    def call(self, *args: Any) -> NoReturn:
        raise AssertionError("it asks for no op, and reroutes nothing")

    backward = give_up = see_script = call
