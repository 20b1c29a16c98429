"""Autograd's nodes and its engine."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, _engine_run_backward, get_gradient_edge

from gradguard._torch.threads import wrapped_for_this_thread

next_node_number = torch._C._autograd._get_sequence_nr

Edge = tuple[Node, int]
"""Where a tensor's cotangent goes: its node, and which of that node's outputs it is."""


def node_number(node: Node) -> int:
    """The node's sequence number, which counts up as one thread makes nodes."""
    return node._sequence_nr()


def is_python_node(node: Node) -> bool:
    """Whether it belongs to an `autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def wrap_backward(node: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Have the engine call `wrap(backward)` for this one node of an `autograd.Function`."""
    reference = weakref.ref(node)  # a cycle would keep the graph alive
    for name in ("apply", "apply_boxed"):
        if method := getattr(type(node), name, None):
            setattr(node, name, wrap(lambda *args, method=method: method(reference(), *args)))


def reduces_by_product(node: Node) -> bool:
    """Whether it is a reduction such as `scatter_reduce`, with `reduce="prod"`."""
    return getattr(node, "_saved_reduce", None) == "prod"


def run_node(node: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One node's gradients, in the order of `next_functions` and not yet summed over broadcast dimensions."""
    results = node.apply(*cotangents) if is_python_node(node) else node(*cotangents)
    results = list(results) if isinstance(results, tuple | list) else [results]
    if not is_python_node(node):
        return results
    # A Function returns a value for each argument, but has an edge only for each tensor.
    wanted = (result for result, needed in zip(results, node.needs_input_grad, strict=False) if needed)
    return [None if child is None else next(wanted) for child, _ in node.next_functions]


def run_node_now(node: Node, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """`run_node`, in the middle of a forward pass that records a graph.

    Autocast is turned off, since it would cache a cast that has no gradient.
    """
    torch._C._set_grad_enabled(False)  # quicker than `no_grad`
    try:
        with torch._C._DisableAutocast():
            return run_node(node, cotangents)
    finally:
        torch._C._set_grad_enabled(True)


def unit_cotangents(node: Node) -> list[Tensor]:
    """A tensor of ones for each result of the node's op."""
    return [torch.ones(slot.shape, dtype=slot.dtype, device=slot.device) for slot in node._input_metadata]


def cotangent_dtypes(node: Node) -> list[torch.dtype]:
    return [slot.dtype for slot in node._input_metadata]


def uses_tf32(node: Node) -> bool:
    """Whether CUDA may round this node's float32 products to ten bits."""
    if not any(slot.device.type == "cuda" for slot in node._input_metadata[:1]):
        return False
    backend = torch.backends.cudnn if node.name().startswith(("Convolution", "Cudnn")) else torch.backends.cuda.matmul
    try:
        return backend.allow_tf32
    except RuntimeError:  # which says that it was set through the newer switches
        return True


def saved_tensors_are_hooked() -> bool:
    """Whether saved tensors go through hooks, as under a non-reentrant checkpoint, where reading one recomputes."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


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


def in_a_pass_of_its_own(work: Callable[[], Any]) -> Any:
    """Do this work inside a tiny backward pass, and return its result.

    It is for calling a node from within another pass, in which a checkpoint gives out each saved tensor only once.
    """
    results = []
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: results.append(work()))
    BackwardCall(
        roots=(leaf,),
        seeds=(leaf.detach(),),
        keep_graph=True,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    ).run()
    return results[0]


def accumulation_refused() -> AbstractContextManager[None]:
    """Makes `backward` raise on the way in. `autograd.grad` still runs."""

    def run_backward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs["accumulate_grad"]:
            raise RuntimeError("it calls `backward` itself, so a trial would add to the gradients")
        return plain(*args, **kwargs)

    return wrapped_for_this_thread(torch.autograd, "_engine_run_backward", run_backward)


def fitted_to(edge: Edge, gradient: Tensor) -> Tensor:
    """What the engine makes of a result of `run_node` on its way, but for the precision."""
    node, index = edge
    slot = node._input_metadata[index]
    return (gradient if slot.dtype.is_complex else gradient.real).sum_to_size(slot.shape)


def edge_of(value: Any) -> Edge:
    """The edge of a tensor or of a `GradientEdge`."""
    edge = get_gradient_edge(value) if isinstance(value, Tensor) else value
    return edge.node, edge.output_nr
