"""Ways to get between the user's code and torch's kernels."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import Function, _SingleLevelFunction
from torch.utils import _python_dispatch

from gradguard._torch.autograd import BackwardCall
from gradguard._torch.threads import ThisThread, wrapped_for_this_thread
from gradguard.monkeypatch import patched

TorchDispatchMode = _python_dispatch.TorchDispatchMode
push_dispatch_mode = _python_dispatch._push_mode
pop_dispatch_mode = _python_dispatch._pop_mode
without_autocast = torch._C._DisableAutocast
without_function_modes = torch._C.DisableTorchFunction
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_OLD_VMAP = torch._C._dispatch_key_parse("VmapMode")
_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]
# Up to torch 2.13, `Function.apply` is Python that passes the call up to its base class.
_CALLS_NATIVE_APPLY = Function if vars(Function)["apply"] is _NATIVE_APPLY else _SingleLevelFunction


def inside_func_transform() -> bool:
    """Whether a `torch.func` transform is running.

    The older `vmap` counts too, under which autograd computes batched gradients and vectorized Jacobians.
    """
    if torch._C._are_functorch_transforms_active():
        return True
    return not torch.compiler.is_dynamo_compiling() and _is_key_included(_OLD_VMAP)


@contextmanager
def without_dispatch_modes() -> Iterator[None]:
    """Take all dispatch modes off. Torch's own context is slow even when there is none."""
    with _python_dispatch._disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
        yield


def called_without(mode: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function with this function mode taken off, unless another lies on top of it."""
    depth = torch._C._len_torch_function_stack()
    if not depth or torch._C._get_function_stack_at(depth - 1) is not mode:
        return function(*args, **kwargs)
    torch._C._pop_torch_function_stack()
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def mutated_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """What an aten op will write to."""
    if not op._schema.is_mutable:
        return []
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def enters_compiled_code(frame: FrameType) -> bool:
    """Whether this is the wrapper that `torch.compile` returned. It is on the stack under `force_eager` too."""
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def has_compiled_parts(model: torch.nn.Module) -> bool:
    """Whether the model or one of its modules has been given to `torch.compile`."""
    marks = ("_orig_mod", "_compiled_call_impl", "_compiler_ctx")  # the last is Lightning's
    return any(getattr(module, mark, None) is not None for module in model.modules() for mark in marks)


def script_as(function: Callable[..., Any], aten_name: str) -> None:
    """Let TorchScript compile calls of a wrapper as the op that it wraps."""
    torch.jit._builtins._register_builtin(function, aten_name)
    weakref.finalize(function, torch.jit._builtins._get_builtin_table().pop, id(function), None)  # the id gets reused


@contextmanager
def scripts_rerouted(call: Callable[..., Any]) -> Iterator[None]:
    """`call(run, *args, **kwargs)` gets each call of TorchScript from Python, which no function mode sees into."""

    def run(plain: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(partial(plain, script), *args, **kwargs)

    with (
        wrapped_for_this_thread(torch._C.ScriptFunction, "__call__", run),
        wrapped_for_this_thread(torch._C.ScriptMethod, "__call__", run),
    ):
        yield


def checkpoint_whole(block: Callable[..., Any], inputs: list[Any], preserve_rng_state: bool) -> Any:
    """A non-reentrant checkpoint that recomputes all of its block. Torch 2.8 has no argument for that."""
    module = torch.utils.checkpoint
    outside = module._enable_checkpoint_early_stop

    def run(*args: Any) -> Any:
        with patched(module, "_enable_checkpoint_early_stop", outside):  # for the checkpoints inside the block
            return block(*args)

    with module.set_checkpoint_early_stop(False):
        return module.checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state)


@contextmanager
def rerouted(
    backward: Callable[[BackwardCall], Any],
    apply: Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any],
    recomputation: Callable[[Callable[..., None], bool], Callable[..., None]],
) -> Iterator[None]:
    """Reroute what a `TorchFunctionMode` does not see.

    `backward` gets each backward pass, and `apply` each `autograd.Function.apply`, with the real one. `recomputation`
    may wrap each non-reentrant checkpoint's recompute function, and is told whether that can run only once.
    """
    module = torch.utils.checkpoint
    thread = ThisThread()
    selective = False  # of the checkpoint that is being entered
    is_on = True

    def run_backward(_: Any, roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        return backward(BackwardCall(tuple(roots), tuple(seeds), *args, **kwargs))

    def run_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (is_on and thread.is_running()):
            return apply(cls, _NATIVE_APPLY.__get__(None, cls), args, kwargs)
        covered = apply_patch.underneath  # which may be another thread's patch
        plain = covered if isinstance(covered, classmethod) else _NATIVE_APPLY
        return plain.__get__(None, cls)(*args, **kwargs)

    def run_checkpoint(plain: Any, function: Any, preserve: bool, context_fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal selective
        selective = context_fn is not module.noop_context_fn
        return plain(function, preserve, context_fn, *args, **kwargs)

    def make_frame(plain: Any, recompute: Callable[..., None], *args: Any) -> Any:
        return plain(recomputation(recompute, selective), *args)

    apply_patch = patched(_CALLS_NATIVE_APPLY, "apply", classmethod(run_apply))
    with (
        apply_patch,
        wrapped_for_this_thread(torch.autograd, "_engine_run_backward", run_backward),
        wrapped_for_this_thread(module, "_checkpoint_without_reentrant_generator", run_checkpoint),
        wrapped_for_this_thread(module, "_CheckpointFrame", make_frame),
    ):
        try:
            yield
        finally:
            is_on = False  # the user's code may have kept a bound `apply`
