"""The adapter to the private state behind `self.log`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from torch import Tensor

from gradguard.ops import all_finite
from gradguard.state.metrics import forget_last_batch
from gradguard.state.snapshots import Saved

_STATE = ("_update_count", "value", "cumulated_batch_size", "has_reset", "_computed", "_forward_cache")
"""The attributes of a logged value that logging changes."""
_ATTRIBUTES = attrgetter("__dict__")
_TABLES = attrgetter("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class _SavedNames:
    """Undoes the first logging of a name."""

    def __init__(self, results: dict[str, Any], names: Iterable[str]) -> None:
        self._results = results
        self.key = id(results)
        self.stamp = frozenset(names)

    def restore(self) -> None:
        for name in self._results.keys() - self.stamp:
            del self._results[name]


class _SavedValue:
    """The state of one logged value. Lightning replaces its tensors and never edits them, so references are enough."""

    def __init__(self, results: dict[str, Any], name: str, metric: Any, attributes: dict[str, Any]) -> None:
        self._results = results
        self._name = name
        self._metric = metric
        self.key = id(metric)
        self._state = {key: attributes[key] for key in _STATE if key in attributes}
        self.stamp = attributes.get("_update_count"), id(attributes.get("value"))

    def restore(self) -> None:
        self._results[self._name] = self._metric
        vars(self._metric).update(self._state)


class LoggedValues:
    """Saves and withdraws what training steps log, so that a replay or a skipped batch is not counted."""

    def __init__(self, trainer: Any) -> None:
        self._connector = trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results

    def save(self) -> Iterator[Saved]:
        """Save all logged values. It runs on every step, so it copies at once and makes the pieces only on demand."""
        results = repeat(self._results)
        metrics = {**self._results}
        attributes = [*map(dict.copy, map(_ATTRIBUTES, metrics.values()))]
        values = map(_SavedValue, results, metrics, metrics.values(), attributes)
        return chain(map(_SavedNames, results, [metrics]), values)

    def are_finite(self) -> bool:
        """Whether all that has been logged as a number is. It waits for the device."""
        values = (vars(metric).get("value") for metric in self._results.values())
        return all_finite([value for value in values if isinstance(value, Tensor)])

    def has_values_from(self, hook: str) -> bool:
        return any(metric.meta.fx == hook for metric in self._results.values())

    def weigh_by(self, batch: Any) -> None:
        """Make this the batch that Lightning takes to be current, by whose size it weights epoch means."""
        self._results.batch = batch
        self._results.batch_size = None

    def published(self) -> list[dict[str, Any]]:
        """Copies of what callbacks, loggers and the progress bar have been shown."""
        return [*map(dict.copy, _TABLES(self._connector))]

    def names(self) -> set[str]:
        """Those under which the logged values are published, with and without the `_step` suffix."""
        return {name for metric in self._results.values() for name in (metric.meta.name, metric.meta.forked_name(True))}

    def withdraw(self, names: set[str], published: list[dict[str, Any]]) -> None:
        """Show the earlier values under these names again, and log nothing for this step."""
        for metric in self._results.values():
            forget_last_batch(metric)
        for table, earlier in zip(_TABLES(self._connector), published, strict=True):
            for name in names & table.keys():
                del table[name]
            table.update({name: earlier[name] for name in names & earlier.keys()})
