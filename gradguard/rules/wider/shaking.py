"""Move each result by a few times its rounding. An answer that rounding decides then moves by much more."""

from __future__ import annotations

import torch
from torch import Tensor

from gradguard.rules.wider.kinds import UNROUNDED
from gradguard.tensors import Noise

_ULPS = 8
_PERIOD = 8191
"""The noise repeats after so many elements."""
_STRIDE = 2749
"""How much further into the noise each result begins than the last."""
_FACTORIZATIONS = frozenset({"det", "logdet", "slogdet", "inverse", "pinverse", "cholesky", "svd", "qr"})
_COUNTING = frozenset({"add", "radd", "sub", "mul", "rmul", "sum", "cumsum"})


class Shaker:
    """Gives the reference its noise. The same seed gives the same noise, as a checkpoint's recomputation needs."""

    def __init__(self) -> None:
        self._noise = Noise().like(torch.empty(_PERIOD, dtype=torch.float32, device="cpu"), -_ULPS, _ULPS)
        self._noise += self._noise.sign()  # so that none is too small to move a value
        self._factors: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def shake(self, op: str, operands: list[Tensor], results: list[Tensor], seed: int) -> None:
        """Move a call's results in place, unless they are exact. Autograd does not see it, as it sees no rounding."""
        name = op.rstrip("_")
        if name in UNROUNDED:
            return
        if name in _COUNTING and all(map(_is_whole, [*operands, *results])):
            return
        for result in results:
            if not _is_expanded(result):
                result.data.mul_(self._factors_for(result, seed * _STRIDE % _PERIOD))

    def shaken_operand(self, op: str, operand: Tensor, seed: int) -> Tensor:
        """A factorization's matrix with noise, and any other op's operand as it is.

        A factorization's rounding is that of its matrix: a singular one's determinant is small, but arbitrary.
        """
        may_factorize = op.startswith("linalg_") or op in _FACTORIZATIONS
        if not may_factorize or "norm" in op:
            return operand
        return operand * self._factors_for(operand, seed * _STRIDE % _PERIOD)

    def _factors_for(self, result: Tensor, start: int) -> Tensor:
        """Numbers near 1 in the result's shape, from this place in the noise on."""
        device = result.device
        dtype = result.dtype.to_real()
        key = device, dtype
        end = start + result.numel()
        if key not in self._factors or len(self._factors[key]) < end:
            period = 1 + self._noise.to(dtype) * torch.finfo(dtype).eps
            self._factors[key] = period.to(device).repeat(result.numel() // _PERIOD + 2)
        return self._factors[key][start:end].view(result.shape)


def _is_expanded(tensor: Tensor) -> bool:
    """Whether several of its elements share their memory, so that it takes no write."""
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _is_whole(tensor: Tensor) -> bool:
    """Whether it is a constant of whole numbers. Masks and counts are exact, and code compares or indexes by them."""
    return not (tensor.requires_grad or tensor.is_complex() or tensor.frac().any())
