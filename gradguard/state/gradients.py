"""Keep parameters' gradients: those that a window starts with, and those that its first pass ends with."""

from __future__ import annotations

import weakref
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradguard._torch import local_part, versions
from gradguard.ops import all_finite
from gradguard.tensors import all_set, is_dense, kept

_GRADIENT = attrgetter("grad")

Stamp = list[int]


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    """This rank's part of each gradient that exists."""
    found = map(_GRADIENT, parameters)
    return [each if type(each) is Tensor else local_part(each) for each in found if each is not None]


def stamp_of(parameters: list[Tensor]) -> Stamp:
    """A value that changes when a gradient is replaced or edited, as by backward. It does not wait for the device."""
    gradients = gradients_of(parameters)
    return [*map(id, gradients), *versions(gradients)]


class StartingGradients:
    """Most loops clear them first, and then no copy is needed."""

    def __init__(self, parameters: list[Tensor], copy: bool) -> None:
        self._parameters, self.is_copied = parameters, copy
        present = [(id(each), gradient) for each in parameters if (gradient := each.grad) is not None]
        self._known = {key: weakref.ref(gradient) for key, gradient in present}
        self._sparse = {key for key, gradient in present if gradient.is_sparse}
        self._copies = {key: kept(gradient.detach()) for key, gradient in present} if copy else {}

    def survive_in(self, parameters: list[Tensor]) -> bool | None:
        """Whether these parameters' gradients are still the same tensors; None if they had none."""
        had = [(each.grad, self._known[id(each)]()) for each in parameters if id(each) in self._known]
        return any(now is not None and now is before for now, before in had) if had else None

    @property
    def were_finite(self) -> bool:
        return all_finite(map(local_part, self._copies.values()))

    def restore(self) -> None:
        """Without a copy they are NaN, so that a replay which does not clear them fails."""
        for parameter in self._parameters:
            parameter.grad = None
            if id(parameter) in self._copies:
                parameter.grad = self._copies[id(parameter)].to(parameter.device, copy=True)
            elif id(parameter) in self._known:
                spoiled = torch.full_like(parameter, torch.nan)
                parameter.grad = spoiled.to_sparse(1) if id(parameter) in self._sparse else spoiled


class SavedGradients:
    """On the host, so that a replay needs no more of the device's memory than the first pass did."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        self.values = [_on_host(each) if is_dense(each) else each for each in gradients]
        self._originals = [weakref.ref(each) if is_dense(each) else None for each in gradients]

    def spoil(self) -> None:
        """A replay that does not clear the gradients as the first pass did must fail, not add to them."""
        for parameter, original in zip(self.parameters, self._originals, strict=True):
            if (gradient := parameter.grad) is None:
                continue
            if original is None:
                parameter.grad = gradient.detach() * torch.nan
            else:
                gradient.data.fill_(torch.nan)

    def restore(self) -> None:
        for parameter in self.parameters:  # first, to make room
            parameter.grad = None
        for parameter, value, original in zip(self.parameters, self.values, self._originals, strict=True):
            if original is not None and value is not None:
                # The same tensor where it lives on, as one of DDP's bucket views does.
                target = torch.empty_like(parameter, dtype=value.dtype) if original() is None else original()
                assert target is not None
                target.data.fill_(torch.nan) if is_compacted(value) else target.data.copy_(value)
                value = target
            parameter.grad = value


def _on_host(gradient: Tensor) -> Tensor:
    """One NaN soon reaches every element of most gradients, and then they need no memory."""
    values = gradient.detach().cpu()
    if (
        values.numel() > 1
        and not values.is_complex()
        and values[(0,) * values.dim()].isnan()
        and all_set(values.isnan())
    ):
        return values.new_full((), torch.nan).expand_as(values)
    return values.clone() if gradient.is_cpu else values


def is_compacted(gradient: Tensor) -> bool:
    return is_dense(gradient) and gradient.numel() > 1 and not any(gradient.stride())
