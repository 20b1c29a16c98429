"""Notice a decision inside a `torch.func` transform, which gets wide values and cannot be kept as written."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradguard import _torch
from gradguard.rules.wider import refusals
from gradguard.rules.wider.evidence import Ranges
from gradguard.rules.wider.op_call import OpCall
from gradguard.rules.wider.values import WideValues
from gradguard.tensors import flattened


class TransformWatch(TorchFunctionMode):
    """Looks at each call inside a transform, and notes a blind spot if it decides by a wide value."""

    def __init__(self, values: WideValues, width: torch.dtype, ranges: Ranges) -> None:
        super().__init__()
        self._values = values
        self._width = width
        self._ranges = ranges

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if _torch.inside_func_transform() and self._values:
            op = OpCall(getattr(function, "__name__", "call").strip("_"), function, args, kwargs or {})
            if _decides(op, result, self._width.itemsize):
                self._ranges.blind_spot = refusals.DECIDES_IN_A_TRANSFORM
        return result


def _decides(op: OpCall, result: Any, wide_size: int) -> bool:
    """Whether the call rounds, compares or narrows a wide value, which has so many bytes.

    A transform's tensors have no memory that could be marked, so any of the wide type is taken to be wide.
    """

    def is_discrete_or_narrow(tensor: Tensor) -> bool:
        is_float = tensor.is_floating_point() or tensor.is_complex()
        return not is_float or tensor.itemsize < wide_size

    operands = [leaf for leaf in op.leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not any(operand.itemsize >= wide_size for operand in operands):
        return False
    results = [output for output in flattened(result) if isinstance(output, Tensor)]
    return op.jumps or any(map(is_discrete_or_narrow, results))
