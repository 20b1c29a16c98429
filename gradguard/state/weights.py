"""A copy of the weights and optimizer state, for optimizers that move them between closure calls."""

from __future__ import annotations

import copy

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradguard.tensors import kept


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:  # on cold caches a plain loop is the quickest
        parameters += group["params"]
    return parameters


def may_act_around_its_closure(optimizer: Optimizer) -> bool:
    """Whether it may touch a weight or a gradient before it calls its closure, as SAM does. Torch's own do not."""
    return not type(optimizer).step.__module__.startswith("torch.optim.")


class SavedWeights:
    """A copy of one optimizer's weights and state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._values = [(parameter, kept(parameter.detach())) for parameter in parameters_of(optimizer)]
        self._state = {parameter: copy.deepcopy(state) for parameter, state in optimizer.state.items()}

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, value in self._values:
            parameter.copy_(value)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
