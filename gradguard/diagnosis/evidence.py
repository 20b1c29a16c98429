"""What a report shows of a bad tensor: how many elements, which samples, and the operands there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradguard import _torch
from gradguard.diagnosis.invocation import Invocation, is_pointwise
from gradguard.records.incident import ElementMap
from gradguard.tensors import is_dense, is_freed, non_finite

MAX_SAMPLES = 32
_MAX_OPERANDS = 6
_MAP_CELLS = 64  # along each side
_LEAST_PICTURE = 16  # the height and width from which a 3-D tensor is taken for a batch of pictures


@dataclass(frozen=True)
class Evidence:
    """The fields of a `Culprit` that describe its bad elements."""

    count: int = 0
    shape: tuple[int, ...] = ()
    samples: tuple[int, ...] = ()
    operands: tuple[str, ...] = ()
    element_map: ElementMap | None = None


class Operands:
    """An op's positional operands, held by reference."""

    def __init__(self, invocation: Invocation) -> None:
        values = [value for value in invocation.args if is_dense(value) or type(value) in (int, float)][:_MAX_OPERANDS]
        self._values = [value.detach() if isinstance(value, Tensor) else value for value in values]
        if _operands_are_reflected(invocation):
            self._values.reverse()
        self._versions = self._current_versions()
        self._pointwise = is_pointwise(invocation.site.op)

    def _current_versions(self) -> list[int]:
        return _torch.versions([value for value in self._values if isinstance(value, Tensor)])

    def at_first_of(self, mask: Tensor) -> tuple[str, ...]:
        """Describe each operand at the mask's first set element. Nothing, if one has since been edited or freed."""
        tensors = [value for value in self._values if isinstance(value, Tensor)]
        if self._versions != self._current_versions() or any(map(is_freed, tensors)):
            return ()
        first = int(mask.flatten().to(torch.uint8).argmax())
        aligned = self._pointwise or all(tensor.shape == mask.shape for tensor in tensors)
        return tuple(_describe(value, mask.shape, first, aligned) for value in self._values)


def gather(
    mask: Tensor | None, batch_size: int | None, operands: Operands | None = None, draw: bool = True
) -> Evidence:
    """The evidence of the elements that `mask` sets, with a map of them if `draw`.

    `batch_size` None means unknown, and then the first dimension is taken for the batch.
    """
    if mask is None or not mask.numel():
        return Evidence()
    samples: list[int] = []
    if mask.dim() and batch_size in (None, len(mask)):
        samples = rows_of(mask, MAX_SAMPLES)
    values = operands.at_first_of(mask) if operands else ()
    return Evidence(int(mask.sum()), tuple(mask.shape), tuple(samples), values, _map_of(mask) if draw else None)


def rows_of(mask: Tensor, most: int | None = None) -> list[int]:
    """The indices in the first dimension at which some element is set."""
    if not mask.numel():
        return []
    by_row = mask if mask.dim() == 1 else mask.flatten(1).any(1)
    return by_row.cpu().numpy().nonzero()[0][:most].tolist()


def column_of(mask: Tensor) -> int | None:
    """The index in the last dimension that all set elements share, where there are several to choose from."""
    if mask.dim() < 2 or mask.shape[-1] < 2:
        return None
    columns = mask.reshape(-1, mask.shape[-1]).any(0).nonzero()
    return int(columns) if len(columns) == 1 else None


def _map_of(mask: Tensor) -> ElementMap:
    """A coarse picture of the mask, in which each cell is a digit: how many ninths of it are set.

    Of a batch of images it shows the first that has a bad element.
    """
    sample = None
    if mask.dim() == 3 and min(mask.shape[1:]) >= _LEAST_PICTURE:
        mask = mask[:, None]
    if mask.dim() == 4:
        sample = int(mask.flatten(1).any(1).to(torch.uint8).argmax())
        is_channels_last = mask.shape[3] <= 4 < mask.shape[1]
        mask = mask[sample].any(2 if is_channels_last else 0)
    plane = mask.reshape(len(mask) if mask.dim() > 1 else 1, -1).cpu().float()  # MPS pools only sizes that divide
    cells = min(plane.shape[0], _MAP_CELLS), min(plane.shape[1], _MAP_CELLS)
    shares = F.adaptive_avg_pool2d(plane[None], cells)[0]
    ninths = (shares * 9).ceil().clamp(max=9).int().tolist()
    return ElementMap(tuple("".join(map(str, row)) for row in ninths), sample)


def _operands_are_reflected(invocation: Invocation) -> bool:
    """Whether the call has its operands in the other order than the source, as for `1 / x`."""
    return getattr(invocation.function, "__name__", "") in ("__rdiv__", "__rtruediv__", "__rpow__", "__rsub__")


def _describe(value: Any, shape: torch.Size, first: int, aligned: bool) -> str:
    """An operand's value at flat index `first` of a result of this shape, or a summary if they do not line up."""
    if not isinstance(value, Tensor):
        return f"{value:.6g}"
    if not value.numel():
        return "empty"
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if aligned and value.dim() <= len(shape) and all(own in (1, full) for own, full in pairs):
        return f"{value.expand(shape).flatten()[first].item():.6g}"
    if (bad := non_finite(value)) is not None:
        return f"holds {value[bad][0].item():.6g}"
    return f"up to {value.abs().max().item():.3g}" if value.is_floating_point() else str(value.dtype)
