"""Keep `torch.compile` out of the guard's code, and let it into the user's."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from gradguard.monkeypatch import patched

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
swap_compiler: Callable[[Any], Any] = _frames.set_eval_frame
"""Sets what compiles the functions that this thread calls next, or None for nothing. Returns the one before."""


def never_compiled(function: Function) -> Function:
    """Have `torch.compile` skip this function.

    Unlike `torch.compiler.disable`, this adds no wrapper and says nothing of the functions that it calls.
    """
    actions = _frames._FrameAction
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    vars(function)["_torchdynamo_disable"] = True  # nor is it inlined into its caller
    return function


def compiled_code_runs_eagerly(when: Callable[[], bool]) -> AbstractContextManager[None]:
    """Run compiled code eagerly whenever `when` says so. Torch's `force_eager` would hold for all threads and code."""
    from torch._dynamo import eval_frame  # which takes a second to import

    patch: patched = patched(eval_frame, "_stance", _Stance(lambda: patch.underneath, when))
    return patch


class _Stance:
    """Stands in for Dynamo's stance. The compiler is off inside it, or it would compile the functions that it asks."""

    def __init__(self, otherwise: Callable[[], Any], is_eager: Callable[[], bool]) -> None:
        self._otherwise = otherwise
        self._is_eager = is_eager

    @property
    @never_compiled
    def stance(self) -> str:
        compiler = swap_compiler(None)
        try:
            return "force_eager" if self._is_eager() else self._otherwise().stance
        finally:
            swap_compiler(compiler)

    @never_compiled
    def __getattr__(self, name: str) -> Any:
        compiler = swap_compiler(None)
        try:
            return getattr(self._otherwise(), name)
        finally:
            swap_compiler(compiler)
