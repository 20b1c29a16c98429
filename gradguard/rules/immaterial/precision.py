"""Run a node's formula in float64, to tell a singular slope from one that only its dtype could not hold."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard.diagnosis.backward_trace import Gradients
from gradguard.repair.double import run_in_double, widened
from gradguard.tensors import flattened, is_freed

_TINY = 2.0**-200


class OutOfReach(Exception):
    """A node cannot be run on this rank alone."""


class InDouble(_torch.TorchDispatchMode):
    """Runs each kernel in float64, but for views and edits in place. Raises `OutOfReach` at a freed FSDP weight."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(argument, Tensor) and is_freed(argument) for argument in flattened(args)):
            raise OutOfReach
        if op.is_view or _torch.mutated_arguments(op, args, kwargs or {}):
            return op(*args, **(kwargs or {}))
        return run_in_double(op, tuple(args), kwargs or {})


@torch.no_grad()
def slope_overflowed(node: Node, index: int, mask: Tensor, cotangents: Gradients) -> bool:
    """Whether some masked element of a node's gradient is finite in float64, and so is not singular."""
    # Tiny cotangents tell an overflow from a pole even when the model itself is in float64.
    with InDouble():
        tiny = [None if cotangent is None else widened(cotangent) * _TINY for cotangent in cotangents]
        gradient = _torch.run_node(node, tiny)[index]
    if gradient is None:
        return True
    singular = (~gradient.isfinite()).sum_to_size(mask.shape) > 0
    return not singular[mask.to(singular.device)].all()
