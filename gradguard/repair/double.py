"""Run a kernel in double precision, on the host if its device has none, as Apple's GPUs do not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradguard.tensors import floats_in, in_double, is_dense, mapped


def run_in_double(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an aten op that writes to no operand on double copies. The results stay wherever they were computed."""
    if not all(map(has_double, {operand.device for operand in floats_in((args, kwargs))})):
        args, kwargs = mapped(_on_host, (args, kwargs))
        op = _linear_backward if op is torch.ops.aten.linear_backward.default else op
    args, kwargs = mapped(in_double, (args, kwargs))
    return op(*args, **kwargs)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in double precision, on the host if need be."""
    return in_double(tensor if has_double(tensor.device) else tensor.cpu())


def has_double(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.cpu() if is_dense(value) else value


def _linear_backward(input: Tensor, cotangent: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    """The kernel behind `nn.Linear` on MPS, which the host lacks."""
    matrix = weight.reshape(-1, weight.shape[-1])
    rows = cotangent.reshape(-1, len(matrix))
    to_input = (rows @ matrix).view(input.shape)
    to_weight = (rows.T @ input.reshape(len(rows), -1)).view(weight.shape)
    return to_input, to_weight, rows.sum(0)
