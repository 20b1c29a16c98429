"""The adapter to the private state behind `self.log`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gradguard.state.metrics import SavedMetric, forget_last_batch
from gradguard.state.snapshots import Saved


class _SavedNames:
    """Undoes the first logging of a name."""

    def __init__(self, results: dict[str, Any]) -> None:
        self._results = results
        self.key, self.stamp = id(results), frozenset(results)

    def restore(self) -> None:
        for name in self._results.keys() - self.stamp:
            del self._results[name]


class _SavedValue(SavedMetric):
    def __init__(self, results: dict[str, Any], name: str) -> None:
        super().__init__(results[name])
        self._results, self._name, self._has_reset = results, name, results[name].has_reset

    def restore(self) -> None:
        super().restore()
        self._results[self._name] = self._metric
        self._results[self._name].has_reset = self._has_reset


class LoggedValues:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def _results(self) -> Any:
        return self._trainer.fit_loop.epoch_loop._results

    def save(self) -> Iterator[Saved]:
        yield _SavedNames(self._results)
        for name in self._results:
            yield _SavedValue(self._results, name)

    def weigh_by(self, batch: Any) -> None:
        """Epoch means are weighted by the size of the batch that Lightning takes to be current."""
        self._results.batch, self._results.batch_size = batch, None

    def published(self) -> list[dict[str, Any]]:
        """Copies of what callbacks, loggers and the progress bar have been shown."""
        return [dict(table) for table in self._tables()]

    def names(self) -> set[str]:
        return {name for each in self._results.values() for name in (each.meta.name, each.meta.forked_name(True))}

    def withdraw(self, names: set[str], published: list[dict[str, Any]]) -> None:
        """Show the earlier values under these names again, and log nothing for this step."""
        for metric in self._results.values():
            forget_last_batch(metric)
        for table, earlier in zip(self._tables(), published, strict=True):
            for name in names & table.keys():
                del table[name]
            table.update({name: earlier[name] for name in names & earlier.keys()})

    def _tables(self) -> list[dict[str, Any]]:
        connector = self._trainer._logger_connector
        return [connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics]
