"""Move each result by a few times its rounding. An answer that rounding decides then moves by much more."""

from __future__ import annotations

import torch
from torch import Tensor

from gradguard.rules.wider.kinds import UNROUNDED
from gradguard.tensors import Noise

_ULPS = 8
_PERIOD, _STRIDE = 8191, 2749
_FACTORIZATIONS = frozenset({"det", "logdet", "slogdet", "inverse", "pinverse", "cholesky", "svd", "qr"})
_COUNTING = frozenset({"add", "radd", "sub", "mul", "rmul", "sum", "cumsum"})


class Shaker:
    def __init__(self) -> None:
        self._noise = Noise().like(torch.empty(_PERIOD, dtype=torch.float32, device="cpu"), -_ULPS, _ULPS)
        self._noise += self._noise.sign()  # so that none is too small to move a value
        self._factors: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def shake(self, op: str, operands: list[Tensor], results: list[Tensor], seed: int) -> None:
        """Unseen by autograd, as rounding is."""
        name = op.rstrip("_")
        if name in UNROUNDED or (name in _COUNTING and all(map(_is_whole, [*operands, *results]))):
            return
        for result in results:
            if not any(stride == 0 and size > 1 for stride, size in zip(result.stride(), result.shape, strict=True)):
                result.data.mul_(self._factors_for(result, seed * _STRIDE % _PERIOD))

    def shaken_operand(self, op: str, operand: Tensor, seed: int) -> Tensor:
        """A factorization's rounding is that of its matrix: a singular one's determinant is small, but arbitrary."""
        if not (op.startswith("linalg_") or op in _FACTORIZATIONS) or "norm" in op:
            return operand
        return operand * self._factors_for(operand, seed * _STRIDE % _PERIOD)

    def _factors_for(self, result: Tensor, start: int) -> Tensor:
        key = device, dtype = result.device, result.dtype.to_real()
        end = start + result.numel()
        if key not in self._factors or len(self._factors[key]) < end:
            period = 1 + self._noise.to(dtype) * torch.finfo(dtype).eps
            self._factors[key] = period.to(device).repeat(result.numel() // _PERIOD + 2)
        return self._factors[key][start:end].view(result.shape)


def _is_whole(tensor: Tensor) -> bool:
    """Masks and counts are exact, and code compares them or indexes by them."""
    return not (tensor.requires_grad or tensor.is_complex() or tensor.frac().any())
