"""Route a step's torch calls and backward passes to a handler."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradguard import _torch
from gradguard._torch import BackwardCall
from gradguard.diagnosis.reentrant import OpenedBlocks
from gradguard.monkeypatch import patched
from gradguard.records.errors import is_the_guards_own
from gradguard.state.replaying import in_a_replay

_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_PROPERTIES_THAT_ARE_OPS = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_METADATA = frozenset({"__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "item", "is_floating_point"})
_OPERATORS = {"__rdiv__": "div", "__rtruediv__": "div", "__truediv__": "div", "__rpow__": "pow", "__rsub__": "sub"}
_OPERATORS |= {f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul", "div", "pow")} | {"__itruediv__": "div_"}
_OPERATORS["__float__"] = "python_float"  # `x.float()` is a cast


class Handler(Protocol):
    """What an `Interceptor` hands a pass's calls to."""

    def call(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op, and return its result."""

    def backward(self, request: BackwardCall) -> Any:
        """Run a backward pass, and return its result."""

    def see_script(self, arguments: Any, results: Any) -> None:
        """Note a call of TorchScript that has returned."""

    def give_up(self, error: Exception) -> None:
        """Note that the handler has raised, and a call has gone on without it. No proof of this pass holds."""


class Adapter(Protocol):
    """Changes how calls run. The handler sees each as it was written."""

    def adapted(self, op: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in its place. `op` is None for what is no op, such as reading an attribute."""

    def as_now(self, recompute: Callable[..., None]) -> Callable[..., None]:
        """Wrap a checkpoint's recomputation to run as calls do now, when its block is about to run the first time."""


class Interceptor(TorchFunctionMode):
    """Hands the torch calls and backward passes of one thread to a handler.

    Only outermost calls reach the handler: an op, or a whole `autograd.Function`, is one call.
    """

    adapter: Adapter | None = None
    read_item: Callable[[Callable[..., Any], Tensor], Any] | None = None
    """Runs `item`, which is no op, for a rule that has a say in the number."""
    see_item: Callable[[Tensor, Any], None] | None = None
    """Gets the tensor and that number."""
    see_gradient: Callable[[Tensor | None], None] | None = None
    """Gets each `grad` that the step's code reads."""
    opened_blocks: OpenedBlocks | None = None
    """If set, it runs the reentrant checkpoints."""

    def __init__(self, handler: Handler, ops: frozenset[str] | None) -> None:
        """Give the handler the calls of these ops, or with None of all."""
        super().__init__()
        _torch.hide_modes_from_fast_paths()
        self._handler = handler
        self._ops = ops
        self._thread = threading.get_ident()
        self._busy = False
        """While set, calls go straight through, so that the handler does not hear its own."""
        self.recomputing = False
        """Whether a checkpoint is rebuilding its activations, which makes no new nodes."""
        self.backward_runs_once = False
        """Selective checkpointing frees what it saved during the first backward pass."""
        self.saw_checkpoint = False
        self.around_recomputation: list[AbstractContextManager[object]] = []
        """Dispatch modes that change values, under which a checkpoint's block must run the second time too."""

    @contextmanager
    def active(self) -> Iterator[None]:
        """Intercept everything within the block."""
        with self.rerouting(), self:
            yield

    @contextmanager
    def rerouting(self) -> Iterator[None]:
        """Intercept what the mode does not see: backward passes, `autograd.Function`s, checkpoints and TorchScript."""
        with _torch.rerouted(self._backward, self._apply, self._recomputation), _torch.scripts_rerouted(self._script):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This runs on every torch call, so the cheap tests come first.
        if not is_dynamo_compiling() and not self._busy:
            op = op_of(function)
            is_an_item = op is None and function is Tensor.item
            if op is None and self.see_gradient and reads_a_gradient(function) and self.is_listening():
                self.see_gradient(function(*args))
            if self.adapter and self.is_listening():
                function = self.adapter.adapted(op, function)
            if is_an_item and self.is_listening():
                return self._item(function, args[0])
            if op is not None and (self._ops is None or op in self._ops) and self.is_listening():
                with patched(self, "_busy", True):
                    return self._hand_over(op, function, args, kwargs or {})
        return function(*args, **kwargs) if kwargs else function(*args)

    def _hand_over(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Have the handler run a call. Outside a replay, an error of the handler's must not end the pass.

        The call then runs without it. An error of a native op looks like the handler's, and so is raised again.
        """
        target = args[0] if args and isinstance(args[0], Tensor) else None
        version = target is not None and _torch.version(target)
        try:
            return self._handler.call(op, function, args, kwargs)
        except Exception as error:
            if in_a_replay() or not is_the_guards_own(error):
                raise
            failure = error.with_traceback(None)
        # An op that has edited its operand already must not do so twice.
        was_edited = target is not None and _torch.version(target) != version
        result = target if was_edited else function(*args, **kwargs)
        self._handler.give_up(failure)
        return result

    def _item(self, function: Callable[..., Any], tensor: Tensor) -> Any:
        value = self.read_item(function, tensor) if self.read_item else function(tensor)
        if self.see_item is not None and not self.recomputing:
            with self.paused():
                self.see_item(tensor, value)
        return value

    def _script(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        if self.is_listening() and not self.recomputing:
            with self.paused():
                self._handler.see_script((args, kwargs), result)
        return result

    def hear_all(self) -> None:
        """Give the handler the calls of all ops, for the rest of the pass."""
        self._ops = None

    def is_listening(self) -> bool:
        """Whether a call made now is the step's own. A recomputation is, even on autograd's thread."""
        ours = self.recomputing or threading.get_ident() == self._thread
        return ours and not self._busy and not _torch.inside_func_transform()

    def paused(self, busy: bool = True) -> patched:
        """A context in which calls go unheard, or with False are heard again."""
        return patched(self, "_busy", busy)

    def _backward(self, request: BackwardCall) -> Any:
        """Have the handler run a backward pass. If it fails outside a replay, the user's pass still runs just once."""
        if not self.is_listening() or torch.compiler.is_compiling():
            return request.run()
        tracked = _TrackedBackward(**vars(request))
        with self.paused():
            try:
                return self._handler.backward(tracked)
            except Exception as error:
                failed_within_the_pass = tracked.has_begun and not tracked.results
                if in_a_replay() or failed_within_the_pass:
                    raise
                self._handler.give_up(error)
            return tracked.results[0] if tracked.results else request.run()

    def _apply(self, cls: Any, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an `autograd.Function` as one call, or open it if it is a reentrant checkpoint."""
        if not self.is_listening() or torch.compiler.is_compiling():
            return apply(*args, **kwargs)
        if cls is CheckpointFunction and self.opened_blocks is not None and _needs_gradient(args[2:]):
            return self.opened_blocks.run(*args)
        op = f"{cls.__name__}.apply"
        apply = self.adapter.adapted(op, apply) if self.adapter else apply
        with self.paused():
            is_wanted = self._ops is None or op in self._ops
            return self._hand_over(op, apply, args, kwargs) if is_wanted else apply(*args, **kwargs)

    def _recomputation(self, recompute: Callable[..., None], runs_once: bool) -> Callable[..., None]:
        """Wrap a checkpoint's recomputation, so that it is intercepted as the block's first run is."""
        if not self.is_listening():
            return recompute
        self.backward_runs_once |= runs_once
        self.saw_checkpoint = True
        recompute = self.adapter.as_now(recompute) if self.adapter else recompute

        def as_in_forward(*args: Any, **kwargs: Any) -> None:
            was_recomputing = self.recomputing
            self.recomputing = True
            try:
                with _torch.without_dispatch_modes(), self.paused(False), self, ExitStack() as modes:
                    for mode in self.around_recomputation:
                        modes.enter_context(mode)
                    recompute(*args, **kwargs)
            finally:
                self.recomputing = was_recomputing

        return as_in_forward


@dataclass(frozen=True)
class _TrackedBackward(BackwardCall):
    """Shows how far the user's backward pass has got. Its fields are lists because the class is frozen."""

    has_begun: list[bool] = field(default_factory=list, init=False)
    results: list[Any] = field(default_factory=list, init=False)

    def run(self) -> Any:
        self.has_begun.append(True)
        self.results.append(super().run())
        return self.results[-1]


def _needs_gradient(inputs: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in inputs)


def reads_a_gradient(function: Any) -> bool:
    """Whether this is the getter of `Tensor.grad`."""
    return getattr(function, "__self__", None) is Tensor.grad and function.__name__ == "__get__"


@lru_cache(maxsize=4096)
def op_of(function: Any) -> str | None:
    """The name of the op that a function runs. None for a read of metadata, and for a backward pass."""
    name = _op_name(function)
    return None if name in _METADATA or function in _BACKWARD_PASSES else name


def _op_name(function: Any) -> str:
    """A name such as `sqrt`, `pow_` or `setitem`. A trailing underscore means in place."""
    name = getattr(function, "__name__", None) or type(function).__name__
    if name == "__get__":
        attribute = getattr(function.__self__, "__name__", name)
        return attribute if attribute in _PROPERTIES_THAT_ARE_OPS else name
    if name in _METADATA or not name.startswith("__"):
        return name
    return _OPERATORS.get(name) or name.strip("_")
