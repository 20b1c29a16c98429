"""Which submodules, weights and buffers a model has. A step may replace one, as `self.target = deepcopy(net)` does."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

from torch import nn

from gradguard import _torch


class Structure:
    """The modules' tables as they were when this was made. Steps seldom change them, so one serves many snapshots."""

    key: Hashable = "structure"
    is_outdated = False
    """Whether a change since then is to stay. One that no step made may come with hooks, as pruning does."""

    def __init__(self, modules: list[nn.Module], has_own_weights: bool) -> None:
        """FSDP swaps a module's weights by itself, and they are then left to it."""
        self.stamp: Hashable = object()
        families = [*map(_torch.own_children, modules)]
        weights = [*map(_torch.own_weights, modules)] if has_own_weights else []
        buffers = [*map(_torch.own_buffers, modules)]
        self._sized = [*families, *weights, *buffers]
        self._sizes = [*map(len, self._sized)]
        # Views stay live, so one comparison with the flat lists shows whether any table has changed.
        self._families = [table.values() for table in families if table]
        self._children = [*chain(*self._families)]
        self._weight_views = [table.values() for table in weights if table and isinstance(table, dict)]
        self._weights = [*chain(*self._weight_views)]
        # TorchScript has tables of its own.
        self._copies = [(table, table.copy()) for table in (*families, *weights) if isinstance(table, dict)]
        self._buffer_names = [(table, {*table}) for table in buffers if isinstance(table, dict)]

    def has_the_same_modules(self) -> bool:
        return [*map(len, self._sized)] == self._sizes and [*chain(*self._families)] == self._children

    def has_the_same_weights(self) -> bool:
        return all(map(is_, chain(*self._weight_views), self._weights))

    def restore(self) -> None:
        """Put the submodules and weights back, and remove new buffers.

        The buffers that it had are saved with their values, elsewhere.
        """
        if self.is_outdated or (self.has_the_same_modules() and self.has_the_same_weights()):
            return
        _fill(self._copies)
        for table, names in self._buffer_names:
            for name in table.keys() - names:
                del table[name]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Show these submodules and weights for a moment."""
        earlier = [] if self.is_outdated else self._copies
        present = [(table, table.copy()) for table, _ in earlier]
        _fill(earlier)
        try:
            yield
        finally:
            _fill(present)


def _fill(tables: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    """Give each table these entries and no others, in place."""
    for table, entries in tables:
        table.clear()
        table.update(entries)
