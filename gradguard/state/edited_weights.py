"""Weights that a step edits by itself, as MoCo's key encoder and SAM do. Only these are copied with each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gradguard._torch import local_part
from gradguard.state.python.pieces import Place
from gradguard.tensors import is_dense, kept

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SavedWeight:
    """A copy of this rank's part of one weight."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.value = kept(local_part(weight.detach()))
        self.key = id(weight)
        self.stamp = object()  # it may have changed at any time

    def restore(self) -> None:
        local_part(self.weight.data).copy_(self.value)


class Checksums:
    """Shows which tensors have been edited, with no copy of them.

    It sums their bits: an edit through `.data` leaves no other trace, and a norm would round a small one away.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
        self._sums = _sums_of(self._tensors)
        self._later: list[Tensor | None] | None = None
        self.places: dict[Tensor, Place] = {}
        """Of the tensors that are no weights of the model."""

    def add(self, places: dict[Tensor, Place]) -> None:
        """Also check these tensors, which are no weights of the model."""
        self._sums += _sums_of([*places])
        self._tensors += places
        self.places |= places

    def take_again(self) -> None:
        """Take the sums that `changed` compares with, however much later that is asked."""
        self._later = self._later or _sums_of(self._tensors)

    def changed(self) -> list[Tensor]:
        """The tensors whose sums differ. Waits once for each device."""
        later = self._later or _sums_of(self._tensors)
        values = _read([*self._sums, *later])
        count = len(self._sums)
        return [tensor for index, tensor in enumerate(self._tensors) if values[index] != values[index + count]]


def _sums_of(tensors: list[Tensor]) -> list[Tensor | None]:
    """Each one's checksum, on its device. None where its elements cannot be viewed as integers."""
    sums: list[Tensor | None] = []
    for tensor in tensors:
        values = local_part(tensor.detach())
        is_plain = is_dense(values) and not values.is_quantized
        integers = _INTEGERS.get(values.itemsize) if is_plain else None
        if integers is None:
            sums.append(None)
        else:
            sums.append(values.view(integers).sum(dtype=integers).long())  # it may wrap around
    return sums


def _read(sums: list[Tensor | None]) -> list[int | None]:
    """The sums as numbers, with one transfer from each device."""
    by_device = defaultdict(list)
    for checksum in sums:
        if checksum is not None:
            by_device[checksum.device].append(checksum)
    values = {device: iter(torch.stack(alike).tolist()) for device, alike in by_device.items()}
    return [checksum if checksum is None else next(values[checksum.device]) for checksum in sums]
