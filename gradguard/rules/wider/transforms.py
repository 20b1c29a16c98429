"""Notice a decision inside a `torch.func` transform, which gets wide values and cannot be kept as written."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradguard import _torch
from gradguard.rules.wider.evidence import Ranges
from gradguard.rules.wider.kinds import Op
from gradguard.rules.wider.values import WideValues
from gradguard.tensors import flattened


class TransformWatch(TorchFunctionMode):
    def __init__(self, values: WideValues, width: torch.dtype, found: Ranges) -> None:
        super().__init__()
        self._values = values
        self._width = width
        self._found = found

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if _torch.inside_func_transform() and self._values:
            op = Op(getattr(function, "__name__", "call").strip("_"), function, args, kwargs or {})
            if _decides(op, result, self._width.itemsize):
                self._found.blind_spot = "a comparison or a cast in a `torch.func` transform"
        return result


def _decides(op: Op, result: Any, width: int) -> bool:
    """A transform's tensors have no memory that could be marked, so any of the wide type is taken to be wide."""
    operands = [each for each in op.leaves if isinstance(each, Tensor) and each.is_floating_point()]
    if not any(each.itemsize >= width for each in operands):
        return False
    results = [each for each in flattened(result) if isinstance(each, Tensor)]
    return op.jumps or any(
        not (each.is_floating_point() or each.is_complex()) or each.itemsize < width for each in results
    )
