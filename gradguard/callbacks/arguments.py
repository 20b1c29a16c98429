"""Record what `training_step` was given, so that a replay can be given the same."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from gradguard.state.batches import RecordedBatch
from gradguard.state.step_record import BatchIsFixed, Runner

Arguments = OrderedDict[str, Any]

_ITERATOR = "any"  # Lightning's name for the `dataloader_iter` argument
_PROGRESS = ("done", "fetched", "length")
_FETCHES = "a step that takes `dataloader_iter` fetches its own batches, so the guard cannot change them"


class _Recorder(Iterator[Any]):
    """Stands in for `dataloader_iter`, and keeps what it gives. A replay that used the real one would read on."""

    def __init__(self, source: Any, copy: bool) -> None:
        self._source = source
        self._copy = copy
        self.items: list[RecordedBatch] = []
        self.progress = [self._progress()]
        """The iterator's counters at the start, and after each call of `next`."""

    def _progress(self) -> dict[str, Any]:
        return {name: getattr(self._source, name, None) for name in _PROGRESS}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __next__(self) -> Any:
        try:
            item = next(self._source)
        finally:
            self.progress.append(self._progress())
        self.items.append(RecordedBatch(item, self._copy))
        return item


class _Player(Iterator[Any]):
    """Stands in for `dataloader_iter` in a replay, with the items and the counters that a `_Recorder` kept."""

    def __init__(self, items: list[Any], progress: list[dict[str, Any]]) -> None:
        self._items = iter(items)
        self._progress = iter(progress)
        vars(self).update(next(self._progress))

    def __next__(self) -> Any:
        vars(self).update(next(self._progress, {}))
        return next(self._items)


class RecordedArguments:
    """The arguments of one call of `training_step`, which has either a batch or a `dataloader_iter`."""

    __slots__ = ("_recorder", "kwargs", "progress", "records")

    def __init__(self, kwargs: Arguments, copy: bool) -> None:
        self.kwargs = kwargs
        """For the first pass."""
        self.progress: Sequence[dict[str, Any]] = ()
        """The Trainer's counters, unless they are sure to be the same in a replay."""
        self._recorder = _Recorder(kwargs[_ITERATOR], copy) if _ITERATOR in kwargs else None
        if self._recorder is not None:
            self.kwargs = OrderedDict({_ITERATOR: self._recorder})
            self.records = self._recorder.items
        else:
            self.records = [RecordedBatch(kwargs["batch"], copy)]

    @property
    def batch(self) -> Any:
        """The batch as it arrived."""
        return self._batch_in([record.batch for record in self.records])

    def fresh_copy(self) -> tuple[Arguments, Any]:
        """Arguments for a replay, and the batch in them."""
        items = [record.fresh_copy() for record in self.records]
        if self._recorder is None:
            return OrderedDict(self.kwargs, batch=items[0]), items[0]
        return OrderedDict({_ITERATOR: _Player(items, self._recorder.progress)}), self._batch_in(items)

    def _batch_in(self, items: list[Any]) -> Any:
        """The one batch in these items, or a list if there are more or none. An iterator's items also hold indices."""
        batches = items if self._recorder is None else [batch for batch, *_ in items]
        return batches[0] if len(batches) == 1 else batches


def on_batch(run: Runner, kwargs: Arguments, weigh_by: Callable[[Any], None], batch: Any) -> Runner:
    """A runner for the same pass on another batch. `run` must read `kwargs` when it is called."""
    if "batch" not in kwargs:
        raise BatchIsFixed(_FETCHES)
    return partial(_run_on, run, kwargs, weigh_by, batch)


def _run_on(run: Runner, kwargs: Arguments, weigh_by: Callable[[Any], None], batch: Any) -> Any:
    arrived = kwargs["batch"]
    kwargs["batch"] = batch
    weigh_by(batch)
    try:
        return run()
    finally:
        kwargs["batch"] = arrived
