"""Every collective that the guard makes. All ranks make the same calls in the same order, whatever each has found."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar
from weakref import ref

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradguard import _torch
from gradguard.records.incident import GRADIENTS, LOSS
from gradguard.state.weights import parameters_of

T = TypeVar("T")

_PATIENCE = 5  # seconds; the ranks have just left a collective together
_BALLOT = 64
"""The length of a vote. It is fixed, so that a rank whose guard has failed can still cast one."""
_meetings = Counter[int]()
"""By the number of collectives before them, which is the same on all ranks."""


@dataclass(frozen=True)
class _Failure:
    error: str


class _RankFailed(RuntimeError):
    """The guard met an error on some rank, and all ranks give up together."""


class Ranks:
    """The processes that train one model. They vote in the job's own group, which is known to work."""

    def __init__(self, together: bool = False, model: nn.Module | None = None) -> None:
        """`together` must be known, since a vote hangs if a rank stays away. They vote on `model`'s device."""
        has_group = dist.is_available() and dist.is_initialized()
        joined = together and has_group
        self.are_apart = has_group and not together and dist.get_world_size() > 1
        """Whether there are other ranks, which do not vote with this one."""
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        tensors = chain(model.parameters(), model.buffers()) if joined and model is not None else ()
        self._device = next((each.device for each in tensors if not (each.is_cpu or each.is_meta)), None)
        self._model = ref(model) if model is not None else lambda: None
        self._collectives = _torch.collectives_so_far()[0] if joined else 0
        """How many the process had made by the end of the latest of these."""
        self.have_parted = False
        """Whether all have heard that some rank's guard has stood aside. No vote follows that."""

    def total(self, values: list[float]) -> list[float]:
        """The sums over all ranks, in one collective unless there are very many. Raises if a rank has left."""
        if self.size == 1:
            return values
        ballot = [0.0, *values]
        have_left, *sums = self._summed(ballot[:_BALLOT] + [0.0] * (_BALLOT - len(ballot)))
        if have_left:
            self.have_parted = True
            raise RuntimeError("the guard of another rank has stood aside")
        return sums + self._summed(ballot[_BALLOT:]) if len(ballot) > _BALLOT else sums[: len(values)]

    def call_the_roll(self, has_left: bool) -> None:
        """A vote on nothing, which a rank whose guard has stood aside answers too. Raises on the others."""
        if has_left:
            self._cast_last_vote()
        else:
            self.total([])

    def _cast_last_vote(self) -> None:
        self.have_parted = True
        self._summed([1.0] + [0.0] * (_BALLOT - 1))

    def _summed(self, values: list[float]) -> list[float]:
        sums = torch.tensor(values, dtype=torch.float64, device=_torch.collective_device(self._device))
        dist.all_reduce(sums)
        self._collectives = _torch.collectives_so_far()[0]
        return sums.tolist()

    @staticmethod
    def leave(parties: list[Ranks]) -> None:
        """Call when a guard stands aside. The other ranks expect one more vote, which tells them to do the same."""

        def after_a_step(optimizer: Optimizer, *_: object) -> None:
            if any(each.have_parted for each in parties):
                return
            has_shared_a_pass = _torch.collectives_so_far()[0] > max(each._collectives for each in parties)
            if has_shared_a_pass and (ranks := next((each for each in parties if each._votes_on(optimizer)), None)):
                ranks._cast_last_vote()

        if parties and not any(each.have_parted for each in parties):
            register_optimizer_step_post_hook(after_a_step)  # for good: torch's hooks cannot remove themselves

    def _votes_on(self, optimizer: Optimizer) -> bool:
        model = self._model()
        return model is not None and not set(model.parameters()).isdisjoint(parameters_of(optimizer))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with _as_the_current(_torch.collective_device(self._device)):
                dist.all_gather_object(values, value)
            self._collectives = _torch.collectives_so_far()[0]
        for rank, each in enumerate(values):
            if isinstance(each, _Failure):
                raise _RankFailed(f"on rank {rank}: {each.error}")
        return values

    def first(self, value: T | None) -> T | None:
        """That of the first rank that has one."""
        return next(filter(None, self.gather(value)), None)

    def attempt(self, work: Callable[[], object]) -> str | None:
        """Run on all ranks what may fail on one, and may `gather`. Returns the error that all have given up for."""
        try:
            failure = None
            try:
                work()
            except _RankFailed:
                raise
            except Exception as error:
                failure = _Failure(repr(error))
            self.gather(failure)  # which answers whichever `gather` the others have come to
        except _RankFailed as error:
            return str(error)
        return None


def all_ranks_arrive() -> bool:
    """Whether they all call this within a few seconds. Unlike a collective it cannot hang, and all get one answer."""
    store, place = _torch.store_of_all_ranks(), _torch.collectives_so_far()[0]
    _meetings[place] += 1
    key = f"gradguard/{place}/{_meetings[place]}"
    if store.add(f"{key}/arrived", 1) == dist.get_world_size():
        return store.compare_set(key, "", "all") == b"all"
    deadline = time.monotonic() + _PATIENCE
    while not store.check([key]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return store.compare_set(key, "", "some") == b"all"


def _as_the_current(device: torch.device) -> AbstractContextManager[object]:
    """Torch sends objects by way of the current device."""
    return nullcontext() if device.index is None else torch.get_device_module(device).device(device)


def pooled(symptoms: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Each symptom that some rank has, the loss first."""
    found = dict.fromkeys(symptom for each in symptoms for symptom in each)
    return tuple(sorted(found, key=lambda symptom: (symptom != LOSS, symptom != GRADIENTS)))
