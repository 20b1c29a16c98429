"""Remember which weights a fault has been seen to endanger, so that a swap mends no step that would not have failed.

Two heads may share a faulty line, while one of them cleans its own gradient, in a hook or after backward. That cannot
be seen from within the pass. So a fault that leads to new weights is left as written, to show whether it fails.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.autograd.graph import Node

from gradguard.diagnosis.graph import leaves_below


class Exposure:
    """By name, since a step may replace its weights."""

    def __init__(self, model: nn.Module, names: set[str]) -> None:
        """It adds to `names`, which outlast a resume."""
        self._model = model
        self._names = names

    def note(self, faults: Iterable[Node]) -> None:
        """Call with the nodes at which a failed step's gradient went bad."""
        self._names |= self._weights_below(faults)

    def covers(self, faults: Iterable[Node]) -> bool:
        """Whether each weight that these lead to is known to have no protection."""
        return self._weights_below(faults) <= self._names

    def _weights_below(self, nodes: Iterable[Node]) -> set[str]:
        leaves = set(map(id, leaves_below(nodes)))
        return {name for name, weight in self._model.named_parameters() if id(weight) in leaves} if leaves else set()
