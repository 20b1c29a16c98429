"""The adapter to torchmetrics' private state, which is in neither `buffers()` nor `state_dict()`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torchmetrics import Metric


def is_metric(module: object) -> TypeGuard[Metric]:
    """Without importing torchmetrics, which takes seconds, and loads transformers where that is installed."""
    loaded = sys.modules.get("torchmetrics")
    return loaded is not None and isinstance(module, loaded.Metric)


class SavedMetric:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._bookkeeping = vars(metric).copy()  # a metric may count by itself, as a running window does
        states = {name: getattr(metric, name) for name in metric._defaults}
        # A list state only grows, so its length is enough. Copying it would make an epoch quadratic.
        self._states = {name: (state, _mark(state)) for name, state in states.items()}
        self.key = id(metric)
        self.stamp = (metric._update_count, *map(id, states.values()))

    def restore(self) -> None:
        vars(self._metric).update(self._bookkeeping)
        for name, (state, mark) in self._states.items():
            setattr(self._metric, name, mark.clone() if isinstance(state, Tensor) else state[:mark])


def _mark(state: Any) -> Any:
    return state.detach().clone() if isinstance(state, Tensor) else len(state)


def forget_last_batch(metric: Metric) -> None:
    """Keep the value of the batch before from being logged a second time."""
    metric._forward_cache = None
