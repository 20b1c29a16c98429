"""Keep parameters' gradients: those that a step starts with, and those that its first pass ends with."""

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

GradientStamp = list[int]


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    """This rank's part of each gradient that exists."""
    found = map(_GRADIENT, parameters)
    return [grad if type(grad) is Tensor else local_part(grad) for grad in found if grad is not None]


def stamp_of(parameters: list[Tensor]) -> GradientStamp:
    """A value that changes when a gradient is replaced or edited, as by backward. It does not wait for the device."""
    gradients = gradients_of(parameters)
    return [*map(id, gradients), *versions(gradients)]


class StartingGradients:
    """The gradients that parameters have before a step. Most loops clear them first, and then no copy is needed."""

    def __init__(self, parameters: list[Tensor], copy: bool) -> None:
        self._parameters = parameters
        self.is_copied = copy
        present = [(id(weight), gradient) for weight in parameters if (gradient := weight.grad) is not None]
        self._known = {key: weakref.ref(gradient) for key, gradient in present}
        self._sparse = {key for key, gradient in present if gradient.is_sparse}
        self._copies = {key: kept(gradient.detach()) for key, gradient in present} if copy else {}

    def survive_in(self, parameters: list[Tensor]) -> bool | None:
        """Whether these parameters' gradients are still the same tensors; None if they had none."""
        had = [(weight.grad, self._known[id(weight)]()) for weight in parameters if id(weight) in self._known]
        return any(now is not None and now is before for now, before in had) if had else None

    @property
    def were_finite(self) -> bool:
        return all_finite(map(local_part, self._copies.values()))

    def restore(self) -> None:
        """Put them back for a replay. Without a copy they are NaN, so that a replay which does not clear them fails."""
        for parameter in self._parameters:
            parameter.grad = None
            if id(parameter) in self._copies:
                parameter.grad = self._copies[id(parameter)].to(parameter.device, copy=True)
            elif id(parameter) in self._known:
                spoiled = torch.full_like(parameter, torch.nan)
                parameter.grad = spoiled.to_sparse(1) if id(parameter) in self._sparse else spoiled


class SavedGradients:
    """A copy of the gradients that a pass has left.

    It is on the host, so that a replay needs no more of the device's memory than the first pass did.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        self.values = [_on_host(gradient) if is_dense(gradient) else gradient for gradient in gradients]
        self._originals = [weakref.ref(gradient) if is_dense(gradient) else None for gradient in gradients]

    def spoil(self) -> None:
        """Fill the gradients with NaN.

        A replay that does not clear the gradients as the first pass did must fail, not add to them.
        """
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
                if is_compacted(value):
                    target.data.fill_(torch.nan)
                else:
                    target.data.copy_(value)
                value = target
            parameter.grad = value


def _on_host(gradient: Tensor) -> Tensor:
    """A copy on the host. One NaN soon reaches every element of most gradients, and then they need no memory."""
    values = gradient.detach().cpu()
    can_be_compacted = values.numel() > 1 and not values.is_complex()
    first = (0,) * values.dim()  # a look at it spares most finite gradients the scan
    if can_be_compacted and values[first].isnan() and all_set(values.isnan()):
        return values.new_full((), torch.nan).expand_as(values)
    return values.clone() if gradient.is_cpu else values


def is_compacted(gradient: Tensor) -> bool:
    """Whether it is one element expanded, as a saved gradient is that holds nothing but NaN."""
    return is_dense(gradient) and gradient.numel() > 1 and not any(gradient.stride())
