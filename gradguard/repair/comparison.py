"""How far two passes' gradients are apart, measured so that a large neighbour hides nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce

import torch
from torch import Tensor

from gradguard._torch import local_part
from gradguard.tensors import Noise

_WIDTH = 1021  # a prime, so that no row or column of a weight falls into one sum
_CHUNK = _WIDTH * 256  # elements

# A difference is a common factor if its cosine with the values is above `_ALIGNED`. A few elements align by chance.
_ALIGNED = 0.99
_FEWEST_TO_ALIGN = 8


def sketch_of(gradient: Tensor | None) -> Tensor | None:
    """A small gradient itself, or else a thousand weighted sums of it, which change if any element does."""
    if gradient is None:
        return None
    values = _flat(gradient)
    wide = torch.promote_types(values.dtype, torch.float32)
    rows, left_over = divmod(values.numel(), _WIDTH)
    if rows < 4:
        return values.to(wide, copy=True)
    whole_rows, rest = values.split_with_sizes([rows * _WIDTH, left_over])
    weights = _weights_of(rows, wide, values.device)
    matrix = whole_rows.view(rows, _WIDTH)
    if values.dtype == wide:
        return torch.cat([weights @ matrix, rest])
    # A block at a time, since a wider copy of the whole would take twice its memory.
    blocks = zip(weights.split(_CHUNK // _WIDTH), matrix.split(_CHUNK // _WIDTH), strict=True)
    sums = reduce(torch.add, (block_weights @ block.to(wide) for block_weights, block in blocks))
    return torch.cat([sums, rest.to(wide)])


@lru_cache(maxsize=64)
def _weights_of(rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Random weights for the rows, the same each time, so that two sketches can be compared."""
    weights = Noise().signed_like(torch.empty(rows, dtype=torch.float32, device="cpu")) / rows**0.5
    return weights.to(device, dtype)


@dataclass
class Difference:
    """How far two tensors are apart.

    Only the elements that differ count: a value that came back bit for bit lends no tolerance to another.
    """

    gap: float = 0.0
    """The largest difference."""
    size: float = 0.0
    """The largest value, in the newer tensor."""
    is_a_factor: bool = False
    """Whether one is a multiple of the other, as a schedule makes it and rounding does not."""

    @property
    def share(self) -> float:
        return self.gap / self.size if self.size else 0.0


def difference(old: Tensor | None, new: Tensor | None) -> Difference:
    """Compare all elements. The gap is infinite if only one of the two is there, or their shapes differ."""
    if old is None or new is None or old.shape != new.shape:
        return Difference() if old is new else Difference(math.inf)
    return _measured([(old, new)])


def difference_where_known(first: Tensor, new: Tensor) -> Difference:
    """Compare the elements that the first pass's gradient can vouch for.

    That leaves out what was not finite, and zeros, which is what clipping by an infinite norm makes of the rest.
    """
    pairs = zip(_flat(first).split(_CHUNK), _flat(new).split(_CHUNK), strict=True)
    on_host = ((old, new.to(old.device)) for old, new in pairs)
    return _measured((old.where(old.isfinite() & (old != 0), new), new) for old, new in on_host if not old.equal(new))


def size_of(gradient: Tensor | None) -> float:
    """The largest magnitude in this rank's part of it."""
    return float(_flat(gradient).abs().max()) if gradient is not None and local_part(gradient).numel() else 0.0


def _measured(pairs: Iterable[tuple[Tensor, Tensor]]) -> Difference:
    """The difference between two tensors that come in matching chunks."""
    found = Difference()
    count = 0
    products = torch.zeros(2, 2, dtype=torch.float64, device="cpu")
    for old, new in pairs:
        if old.equal(new):
            continue
        # Two rows, over the elements that differ: the gaps, and the new values.
        both = torch.stack([old, new]).cpu()[:, (old != new).cpu()].double()
        both[0] -= both[1]
        gap, size = both.abs().amax(1).nan_to_num(math.inf, math.inf).tolist()
        found.gap = max(found.gap, gap)
        found.size = max(found.size, size)
        count += both.shape[1]
        products += both @ both.T

    (gaps_squared, gaps_by_values), (_, values_squared) = products.tolist()
    if count >= _FEWEST_TO_ALIGN:
        found.is_a_factor = abs(gaps_by_values) > _ALIGNED * math.sqrt(gaps_squared * values_squared)
    return found


def _flat(gradient: Tensor) -> Tensor:
    """The real numbers that this rank stores of it, in one row."""
    values = local_part(gradient.detach())
    if values.layout is not torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.reshape(-1)
