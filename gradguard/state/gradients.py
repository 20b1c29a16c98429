"""The gradients that a window starts with, which a loop that accumulates by hand goes on adding to."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor


class StartingGradients:
    """Most loops clear them first, and then no copy is needed."""

    def __init__(self, parameters: list[Tensor], copy: bool) -> None:
        self._parameters = parameters
        present = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        self._known = {
            id(p): (weakref.ref(gradient), gradient.detach().clone() if copy else None) for p, gradient in present
        }

    def survive_in(self, parameters: list[Tensor]) -> bool | None:
        """Whether these parameters' gradients are still the same tensors; None if they had none."""
        had = [(each.grad, self._known[id(each)][0]()) for each in parameters if id(each) in self._known]
        return any(now is not None and now is before for now, before in had) if had else None

    def restore(self) -> None:
        """Without a copy they are NaN, so that a replay which does not clear them fails."""
        for parameter in self._parameters:
            if id(parameter) not in self._known:
                parameter.grad = None
            else:
                saved = self._known[id(parameter)][1]
                parameter.grad = torch.full_like(parameter, torch.nan) if saved is None else saved.clone()
