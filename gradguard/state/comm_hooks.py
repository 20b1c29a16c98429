"""The state of DDP's communication hooks. PowerSGD's carries each step's error, and so a NaN, into the next."""

from __future__ import annotations

import copy
import gc
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradguard import _torch
from gradguard.tensors import kept, mapped


def hook_states_of(model: nn.Module) -> list[Any]:
    """A module does not know its wrapper, so this looks through all objects."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    weights = set(map(id, model.parameters()))
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    own = (each for each in wrappers if "_modules" in vars(each) and not weights.isdisjoint(map(id, each.parameters())))
    return [state for each in own for state in _torch.comm_hook_states(each) if _attributes_of(state)]


class SavedHookState:
    def __init__(self, state: Any) -> None:
        self._state = state
        self._attributes = mapped(_copied, _attributes_of(state))
        self.key, self.stamp = id(state), object()

    def restore(self) -> None:
        for name, value in mapped(_copied, self._attributes).items():
            setattr(self._state, name, value)


def _attributes_of(state: Any) -> dict[str, Any]:
    """A process group, which is all the state that most hooks have, has none."""
    names = [*getattr(state, "__dict__", ()), *getattr(type(state), "__slots__", ())]
    return {name: getattr(state, name) for name in names if hasattr(state, name)}


def _copied(value: Any) -> Any:
    if type(value) is Tensor:
        return kept(value)
    return copy.deepcopy(value) if isinstance(value, np.random.RandomState | np.random.Generator) else value
