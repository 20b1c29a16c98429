"""`num_items_in_batch`, which the trainer counts over a whole window and all ranks, when a rule changes the batches."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from gradguard.loops.huggingface.microbatches import TrainerBatch, generates_its_batches
from gradguard.ranks import Ranks

_GENERATED = "the trainer scores its completions against each other, so the guard cannot change its batches"
_OWN_COUNT = "the trainer has a `get_batch_samples` of its own, so the guard cannot count a changed batch's items"
_COUNTED_APART = "the step's batches were not counted together, so the guard cannot count a changed batch's items"
_AS_FETCHED = object()


class ItemCount:
    """Counts a step's items again for a replay on changed batches, or says why that cannot be done."""

    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self._count = _AS_FETCHED
        """The count for the coming replay."""
        self.fetched: list[Any] = []
        """The batches of the coming step."""
        self._fetched_count: Any = None
        stock = sys.modules["transformers.trainer"].Trainer.get_batch_samples
        self._refusal = None if getattr(trainer.get_batch_samples, "__func__", None) is stock else _OWN_COUNT
        if generates_its_batches(trainer):
            self._refusal = _GENERATED

    def fetch(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `get_batch_samples`, and keep its batches and its count."""
        self.forget()
        self.fetched, self._fetched_count = plain(*args, **kwargs)
        return self.fetched, self._fetched_count

    def forget(self) -> None:
        self.fetched = []
        self._fetched_count = None
        self._count = _AS_FETCHED

    def refusal(self, window: list[TrainerBatch]) -> str | None:
        """Why the batches must stay as they are, if they must. The same on every rank."""
        is_one_count = all(microbatch.items is self._fetched_count for microbatch in window)
        return self._refusal or (None if is_one_count else _COUNTED_APART)

    def renew(self, batches: list[Any], window: list[TrainerBatch]) -> None:
        """Count the items of these batches, if a rule has changed any of them on any rank. A collective."""
        self._count = _AS_FETCHED
        if self.refusal(window):
            return
        unchanged = set(map(id, [*self.fetched, *(microbatch.recorded.batch for microbatch in window)]))
        has_changed = not unchanged.issuperset(map(id, batches))
        if any(self._ranks.gather(has_changed)):
            self._count = self._trainer._get_num_items_in_batch(batches, self._trainer.args.device)

    def of(self, microbatch: TrainerBatch) -> Any:
        """The `num_items_in_batch` to give this batch in a replay."""
        return microbatch.items if self._count is _AS_FETCHED else self._count
