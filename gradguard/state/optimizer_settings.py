"""The numbers that an optimizer of the user's changes before it calls its closure, as a warm-up's count and rate."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer


class EarlySettings:
    """Lets a skip take those changes back. Make it as the optimizer's step is entered."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._tables = [(table, table.copy()) for table in (vars(optimizer), *optimizer.param_groups)]
        self._changes: list[tuple[dict[str, Any], str, Any]] = []
        self._new: list[tuple[dict[str, Any], str]] = []

    def note_changes(self) -> None:
        """Note what has changed, as the closure is first called.

        What the pass itself changes, such as a rate, moves on after a skip.
        """
        self._changes = [
            (table, name, value)
            for table, before in self._tables
            for name, value in before.items()
            if isinstance(value, int | float) and table.get(name) is not value
        ]
        added = ((table, name) for table, before in self._tables for name in table.keys() - before.keys())
        self._new = [(table, name) for table, name in added if type(table[name]) is int]  # a count that has just begun

    def restore(self) -> None:
        for table, name, value in self._changes:
            table[name] = value
        for table, name in self._new:
            table.pop(name, None)
