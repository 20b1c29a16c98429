"""Every use of torch's private API, so that a new torch release has one file to break."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction
from torch.autograd.graph import Node, _engine_run_backward, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch

from gradguard.patching import patched

TorchDispatchMode = _python_dispatch.TorchDispatchMode
push_dispatch_mode = _python_dispatch._push_mode
pop_dispatch_mode = _python_dispatch._pop_mode
without_dispatch_modes = _python_dispatch._disable_current_modes
inside_func_transform = torch._C._are_functorch_transforms_active
next_node_number = torch._C._autograd._get_sequence_nr
_VERSION = attrgetter("_version")
_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]
# Up to torch 2.13, `Function.apply` is Python that passes the call up to its base class.
_CALLS_NATIVE_APPLY = Function if vars(Function)["apply"] is _NATIVE_APPLY else _SingleLevelFunction

Edge = tuple[Node, int]
"""Where a tensor's cotangent goes: its node, and which of that node's outputs it is."""


def node_number(node: Node) -> int:
    """Counts up as one thread makes nodes."""
    return node._sequence_nr()


def is_python_node(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def reduces_by_product(node: Node) -> bool:
    return getattr(node, "_saved_reduce", None) == "prod"


def run_node(node: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One node's gradients, in the order of `next_functions` and not yet summed over broadcast dimensions."""
    results = node.apply(*cotangents) if is_python_node(node) else node(*cotangents)
    results = list(results) if isinstance(results, tuple | list) else [results]
    if not is_python_node(node):
        return results
    wanted = (result for result, needed in zip(results, node.needs_input_grad, strict=False) if needed)
    return [None if child is None else next(wanted) for child, _ in node.next_functions]


def unit_cotangents(node: Node) -> list[Tensor]:
    return [torch.ones(slot.shape, dtype=slot.dtype, device=slot.device) for slot in node._input_metadata]


def version(tensor: Tensor) -> int:
    """Counts in-place edits."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


def versions(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def saved_tensors_are_hooked() -> bool:
    """True inside non-reentrant checkpointing, where reading a saved tensor recomputes the block."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def own_buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's live table, `None` entries included."""
    return module._buffers


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def norms_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors)


def saved_unscale_records(scaler: GradScaler) -> Callable[[], None]:
    """A function that restores which optimizers the scaler has unscaled since its last update."""
    return partial(setattr, scaler, "_per_optimizer_states", scaler._per_optimizer_states)


def enters_compiled_code(frame: FrameType) -> bool:
    """Whether this is the wrapper that `torch.compile` returned. It is on the stack under `force_eager` too."""
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def has_compiled_parts(model: torch.nn.Module) -> bool:
    marks = ("_orig_mod", "_compiled_call_impl", "_compiler_ctx")  # the last is Lightning's
    return any(getattr(module, mark, None) is not None for module in model.modules() for mark in marks)


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    return any(local_part(each) is not each for each in tensors)


def script_as(function: Callable[..., Any], aten_name: str) -> None:
    """Let TorchScript compile calls of a wrapper as the op that it wraps."""
    torch.jit._builtins._register_builtin(function, aten_name)


@contextmanager
def ddp_kept_local(together: bool) -> Iterator[None]:
    """Like `no_sync` on every DDP wrapper that runs, which the guard may never have been shown.

    `together` says that all ranks do this, so that buffers can be broadcast as usual.
    """
    plain, wrappers = DistributedDataParallel.forward, {}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # DDP would remember the parameters as used, and fail on the next step that gives one no gradient.
        if self.find_unused_parameters and together:
            return plain(self, *args, **kwargs)
        if self not in wrappers:
            wrappers[self], self.require_forward_param_sync = self.require_forward_param_sync, together
        with self.no_sync():
            return plain(self, *args, **kwargs)

    try:
        with patched(DistributedDataParallel, "forward", forward):
            yield
    finally:
        for wrapper, flag in wrappers.items():
            wrapper.require_forward_param_sync = flag


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise InterruptedError("code that one rank runs again by itself must not wait for the others")
        return op(*args, **(kwargs or {}))


def collectives_refused() -> AbstractContextManager[Any]:
    """Turns what would be a hang into an error."""
    return _NoCollectives() if torch.distributed.is_available() and torch.distributed.is_initialized() else ExitStack()


def mutated_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """What an aten op will write to."""
    if not op._schema.is_mutable:
        return []
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


@dataclass(frozen=True)
class BackwardCall:
    """A call of `backward` or `autograd.grad`, as the engine gets it."""

    roots: tuple[Any, ...]
    seeds: tuple[Tensor | None, ...]
    keep_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    allow_unreachable: bool
    accumulate_grad: bool

    def run(self) -> Any:
        return _engine_run_backward(
            self.roots,
            self.seeds,
            self.keep_graph,
            self.create_graph,
            self.inputs,
            self.allow_unreachable,
            accumulate_grad=self.accumulate_grad,
        )

    def as_probe(self, inputs: tuple[Any, ...]) -> BackwardCall:
        """The same pass, returning its gradients and leaving the graph and `.grad` as they are."""
        return replace(
            self, keep_graph=True, create_graph=False, inputs=inputs, allow_unreachable=True, accumulate_grad=False
        )


def edge_of(value: Any) -> Edge:
    """Takes a tensor or a `GradientEdge`."""
    edge = get_gradient_edge(value) if isinstance(value, Tensor) else value
    return edge.node, edge.output_nr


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
    start_checkpoint, frame_type = module._checkpoint_without_reentrant_generator, module._CheckpointFrame

    def run_backward(roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        return backward(BackwardCall(tuple(roots), tuple(seeds), *args, **kwargs))

    def run_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return apply(cls, _NATIVE_APPLY.__get__(None, cls), args, kwargs)

    selective = False

    def run_checkpoint(function: Any, preserve: bool, context_fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal selective
        selective = context_fn is not module.noop_context_fn
        return start_checkpoint(function, preserve, context_fn, *args, **kwargs)

    def make_frame(recompute: Callable[..., None], *args: Any) -> Any:
        return frame_type(recomputation(recompute, selective), *args)

    with ExitStack() as stack:
        stack.enter_context(patched(torch.autograd, "_engine_run_backward", run_backward))
        stack.enter_context(patched(_CALLS_NATIVE_APPLY, "apply", classmethod(run_apply)))
        stack.enter_context(patched(module, "_checkpoint_without_reentrant_generator", run_checkpoint))
        stack.enter_context(patched(module, "_CheckpointFrame", make_frame))
        yield
