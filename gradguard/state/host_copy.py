"""A copy of everything that training changes, in host memory, to roll back to."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradguard._torch import local_part
from gradguard.state.python.snapshot import PythonState, undo
from gradguard.state.python.withdrawal import after_a_rollback
from gradguard.state.snapshots import Snapshot
from gradguard.state.weights import parameters_of
from gradguard.tensors import is_dense, mapped


class _HostTensor:
    """A tensor, and a copy of this rank's part of it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._value = local_part(tensor.detach()).to("cpu", copy=True)

    @torch.no_grad()
    def restored(self) -> Tensor:
        """Put the value back, and return the tensor."""
        target = local_part(self._tensor.data)
        if target.layout is torch.strided and target.shape == self._value.shape and 0 not in target.stride():
            target.copy_(self._value)
        else:
            self._tensor.data = self._value.to(target.device, copy=True)
        return self._tensor


class _HostOptimizer:
    """An optimizer's state, and the settings of its groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._state = {parameter: mapped(_to_host, dict(state)) for parameter, state in optimizer.state.items()}
        self._groups = [mapped(_to_host, _settings(group)) for group in optimizer.param_groups]

    def restore(self) -> None:
        self._optimizer.state.clear()
        self._optimizer.state.update({parameter: mapped(_from_host, state) for parameter, state in self._state.items()})
        for group, settings in zip(self._optimizer.param_groups, self._groups, strict=False):  # groups may be added
            group.update(mapped(_from_host, settings))


class HostCopy:
    """The weights, buffers, modules' attributes and optimizers, as one step found them."""

    def __init__(
        self,
        model: nn.Module,
        start: Snapshot,
        attributes: PythonState,
        optimizers: list[Optimizer],
        others: Iterable[Any],
    ) -> None:
        """`start` and `attributes` are from before the forward pass.

        `others`, such as schedulers, have `state_dict`.
        """
        optimized = (weight for optimizer in optimizers for weight in parameters_of(optimizer))
        parameters = dict.fromkeys([*model.parameters(), *optimized])
        self._weights = [_HostTensor(weight) for weight in parameters if not nn.parameter.is_lazy(weight)]
        self._model = model
        self._modules = dict(model.named_modules())
        self._named_weights = dict(model.named_parameters())
        self._buffers = Snapshot(saved.on_host() for saved in start.buffers)
        self._attributes = attributes.on_modules()
        self._optimizers = [_HostOptimizer(optimizer) for optimizer in optimizers]
        self._others = [(owner, _state_of(owner)) for owner in others]

    def restore(self) -> None:
        for weight in self._weights:
            weight.restored()
        self._buffers.restore()
        self._pass_on_to_successors()
        undo(after_a_rollback(self._attributes.changes()))
        for optimizer in self._optimizers:
            optimizer.restore()
        for owner, state in self._others:
            owner.load_state_dict(copy.deepcopy(state))

    def _pass_on_to_successors(self) -> None:
        """A weight or a submodule that has been replaced since gets the values of the one that had its name."""
        pairs: list[tuple[Any, Tensor]]
        pairs = [(self._named_weights.get(name), new) for name, new in self._model.named_parameters()]
        for path, module in self._model.named_modules():
            earlier = dict(self._modules.get(path, module).named_buffers(recurse=False))
            pairs += [(earlier.get(name), new) for name, new in module.named_buffers(recurse=False)]
        for old, new in pairs:
            if old is not new and is_dense(old) and is_dense(new) and old.shape == new.shape:
                new.data.copy_(old.data)


def _state_of(owner: Any) -> Any:
    """A copy of its `state_dict`, with a module's tensors on the host."""
    if isinstance(owner, nn.Module):
        state = owner.state_dict()
        state.update({name: value.to("cpu", copy=True) for name, value in state.items() if isinstance(value, Tensor)})
        return state
    return copy.deepcopy(owner.state_dict())


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _to_host(value: Any) -> Any:
    return _HostTensor(value) if isinstance(value, Tensor) else copy.deepcopy(value)


def _from_host(value: Any) -> Any:
    return value.restored() if isinstance(value, _HostTensor) else copy.deepcopy(value)
