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
    def __init__(self, weight: Tensor) -> None:
        self.weight, self.value = weight, kept(local_part(weight.detach()))
        self.key, self.stamp = id(weight), object()  # it may have changed at any time

    def restore(self) -> None:
        local_part(self.weight.data).copy_(self.value)


class Checksums:
    """Of the bits: an edit through `.data` leaves no other trace, and a norm would round a small one away."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [each for each in tensors if not nn.parameter.is_lazy(each)]
        self._sums = _sums_of(self._tensors)
        self._later: list[Tensor | None] | None = None
        self.places: dict[Tensor, Place] = {}
        """Of the tensors that are no weights of the model."""

    def add(self, places: dict[Tensor, Place]) -> None:
        self._sums += _sums_of([*places])
        self._tensors += places
        self.places |= places

    def take_again(self) -> None:
        """For `changed` to compare with, however much later that is asked."""
        self._later = self._later or _sums_of(self._tensors)

    def changed(self) -> list[Tensor]:
        """Waits once for each device."""
        values = _read([*self._sums, *(self._later or _sums_of(self._tensors))])
        return [each for index, each in enumerate(self._tensors) if values[index] != values[index + len(self._sums)]]


def _sums_of(tensors: list[Tensor]) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for values in (local_part(each.detach()) for each in tensors):
        integers = _INTEGERS.get(values.itemsize) if is_dense(values) and not values.is_quantized else None
        found.append(
            None if integers is None else values.view(integers).sum(dtype=integers).long()
        )  # it may wrap around
    return found


def _read(sums: list[Tensor | None]) -> list[int | None]:
    by_device = defaultdict(list)
    for each in sums:
        if each is not None:
            by_device[each.device].append(each)
    values = {device: iter(torch.stack(alike).tolist()) for device, alike in by_device.items()}
    return [each if each is None else next(values[each.device]) for each in sums]
