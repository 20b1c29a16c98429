"""The adapter to torchmetrics' private state, which is in neither `buffers()` nor `state_dict()`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torchmetrics import Metric


def is_metric(module: object) -> TypeGuard[Metric]:
    """Tells without importing torchmetrics, which takes seconds, and loads transformers where that is installed."""
    loaded = sys.modules.get("torchmetrics")
    return loaded is not None and isinstance(module, loaded.Metric)


class SavedMetric:
    """A copy of one metric's states and of its other attributes."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._bookkeeping = vars(metric).copy()  # a metric may count by itself, as a running window does
        states = {name: getattr(metric, name) for name in metric._defaults}
        self._states = {name: (state, _copy_of(state)) for name, state in states.items()}
        self.key = id(metric)
        self.stamp = (metric._update_count, *map(id, states.values()))

    def restore(self) -> None:
        vars(self._metric).update(self._bookkeeping)
        for name, (state, saved) in self._states.items():
            if isinstance(state, Tensor):
                setattr(self._metric, name, saved.clone())
            else:
                state[:] = saved  # in place, since the metrics of a collection share their lists


def _copy_of(state: Any) -> Any:
    """Of a tensor or a list. A list's length would not do: calling a metric resets it, which clears the list."""
    return state.detach().clone() if isinstance(state, Tensor) else list(state)


def declared_states(module: object) -> frozenset[str]:
    """The names that a metric has given to `add_state`."""
    return frozenset(module._defaults if is_metric(module) else ())


def forget_last_batch(metric: Metric) -> None:
    """Keep the value of the batch before from being logged a second time."""
    metric._forward_cache = None
