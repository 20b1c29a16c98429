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
    """Stands in for `dataloader_iter`. A replay that used the real one would read the next batch."""

    def __init__(self, source: Any, copy: bool) -> None:
        self._source, self._copy = source, copy
        self.items: list[RecordedBatch] = []
        self.progress = [self._progress()]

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
    def __init__(self, items: list[Any], progress: list[dict[str, Any]]) -> None:
        self._items, self._progress = iter(items), iter(progress)
        vars(self).update(next(self._progress))

    def __next__(self) -> Any:
        vars(self).update(next(self._progress, {}))
        return next(self._items)


class RecordedArguments:
    __slots__ = ("_recorder", "kwargs", "progress", "records")

    def __init__(self, kwargs: Arguments, copy: bool) -> None:
        self.kwargs = kwargs
        """For the first pass."""
        self.progress: Sequence[dict[str, Any]] = ()
        """The Trainer's counters, unless they are sure to be the same in a replay."""
        self._recorder = _Recorder(kwargs[_ITERATOR], copy) if _ITERATOR in kwargs else None
        if self._recorder is not None:
            self.kwargs, self.records = OrderedDict({_ITERATOR: self._recorder}), self._recorder.items
        else:
            self.records = [RecordedBatch(kwargs["batch"], copy)]

    @property
    def batch(self) -> Any:
        return self._batch_in([each.batch for each in self.records])

    def fresh_copy(self) -> tuple[Arguments, Any]:
        """Arguments for a replay, and the batch in them."""
        items = [each.fresh_copy() for each in self.records]
        if self._recorder is None:
            return OrderedDict(self.kwargs, batch=items[0]), items[0]
        return OrderedDict({_ITERATOR: _Player(items, self._recorder.progress)}), self._batch_in(items)

    def _batch_in(self, items: list[Any]) -> Any:
        batches = items if self._recorder is None else [batch for batch, *_ in items]
        return batches[0] if len(batches) == 1 else batches


def on_batch(run: Runner, kwargs: Arguments, weigh_by: Callable[[Any], None], batch: Any) -> Runner:
    """`run` reads `kwargs` when it is called. This gives a runner for which they hold another batch."""
    if "batch" not in kwargs:
        raise BatchIsFixed(_FETCHES)
    return partial(_run_on, run, kwargs, weigh_by, batch)


def _run_on(run: Runner, kwargs: Arguments, weigh_by: Callable[[Any], None], batch: Any) -> Any:
    arrived, kwargs["batch"] = kwargs["batch"], batch
    weigh_by(batch)
    try:
        return run()
    finally:
        kwargs["batch"] = arrived
