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
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(each, Tensor) and is_freed(each) for each in flattened(args)):
            raise OutOfReach
        if op.is_view or _torch.mutated_arguments(op, args, kwargs or {}):
            return op(*args, **(kwargs or {}))
        return run_in_double(op, tuple(args), kwargs or {})


@torch.no_grad()
def slope_overflowed(node: Node, index: int, mask: Tensor, cotangents: Gradients) -> bool:
    # Tiny cotangents tell an overflow from a pole even when the model itself is in float64.
    with InDouble():
        gradient = _torch.run_node(node, [None if c is None else widened(c) * _TINY for c in cotangents])[index]
    if gradient is None:
        return True
    singular = (~gradient.isfinite()).sum_to_size(mask.shape) > 0
    return not singular[mask.to(singular.device)].all()
