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
        self.rank = 0
        self.size = 1
        self.are_apart = has_group and not together and dist.get_world_size() > 1
        """Whether there are other ranks, which do not vote with this one."""
        self.have_parted = False
        """Whether all have heard that some rank's guard has stood aside. No vote follows that."""
        self.collectives_so_far = 0
        """How many the process had made by the end of the guard's latest."""
        self._model = ref(model) if model is not None else lambda: None
        self._device: torch.device | None = None
        if together and has_group:
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
            self.collectives_so_far = _torch.collectives_so_far()[0]
            tensors = chain(model.parameters(), model.buffers()) if model is not None else ()
            self._device = next((tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)), None)

    def total(self, values: list[float]) -> list[float]:
        """The sums over all ranks, in one collective unless there are very many. Raises if a rank has left."""
        if self.size == 1:
            return values
        ballot = [0.0, *values]  # the first place is for a rank that leaves
        have_left, *sums = self._summed(ballot[:_BALLOT] + [0.0] * (_BALLOT - len(ballot)))
        if have_left:
            self.have_parted = True
            raise RuntimeError("the guard of another rank has stood aside")
        return sums + self._summed(ballot[_BALLOT:]) if len(ballot) > _BALLOT else sums[: len(values)]

    def cast_last_vote(self) -> None:
        """Answer the other ranks' `total` with the news that this one's guard has stood aside."""
        self.have_parted = True
        self._summed([1.0] + [0.0] * (_BALLOT - 1))

    def _summed(self, values: list[float]) -> list[float]:
        sums = torch.tensor(values, dtype=torch.float64, device=_torch.collective_device(self._device))
        dist.all_reduce(sums)
        self.collectives_so_far = _torch.collectives_so_far()[0]
        return sums.tolist()

    def votes_on(self, optimizer: Optimizer) -> bool:
        model = self._model()
        return model is not None and not set(model.parameters()).isdisjoint(parameters_of(optimizer))

    def gather(self, value: T) -> list[T]:
        """Each rank's value. Inside `attempt`, it raises if another rank has failed."""
        values = [value] * self.size
        if self.size > 1:
            with _as_the_current(_torch.collective_device(self._device)):
                dist.all_gather_object(values, value)
            self.collectives_so_far = _torch.collectives_so_far()[0]
        for rank, answer in enumerate(values):
            if isinstance(answer, _Failure):
                raise _RankFailed(f"on rank {rank}: {answer.error}")
        return values

    def first(self, value: T | None) -> T | None:
        """The value of the first rank that has one."""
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


class Parties:
    """The ranks that the guards behind one boundary vote with, who must be told when those stand aside."""

    def __init__(self) -> None:
        self._parties: list[Ranks] = []

    def add(self, ranks: Ranks) -> None:
        self._parties.append(ranks)

    @property
    def _expect_a_vote(self) -> bool:
        return bool(self._parties) and not any(ranks.have_parted for ranks in self._parties)

    def call_the_roll(self, has_left: bool) -> None:
        """Vote on nothing. If some rank `has_left`, this raises on the others."""
        if self._expect_a_vote and has_left:
            self._parties[-1].cast_last_vote()
        elif self._expect_a_vote:
            self._parties[-1].total([])

    def leave(self) -> None:
        """Have the next step cast the one more vote that the others expect."""
        if self._expect_a_vote:
            register_optimizer_step_post_hook(self._after_a_step)  # for good: torch's hooks cannot remove themselves

    def _after_a_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._expect_a_vote:
            return
        has_shared_a_pass = _torch.collectives_so_far()[0] > max(ranks.collectives_so_far for ranks in self._parties)
        if has_shared_a_pass and (voters := [ranks for ranks in self._parties if ranks.votes_on(optimizer)]):
            voters[0].cast_last_vote()


def all_ranks_arrive() -> bool:
    """Whether they all call this within a few seconds. Unlike a collective it cannot hang, and all get one answer."""
    store = _torch.store_of_all_ranks()
    place = _torch.collectives_so_far()[0]
    _meetings[place] += 1
    key = f"gradguard/{place}/{_meetings[place]}"
    if store.add(f"{key}/arrived", 1) == dist.get_world_size():
        return store.compare_set(key, "", "all") == b"all"
    deadline = time.monotonic() + _PATIENCE
    while not store.check([key]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return store.compare_set(key, "", "some") == b"all"


def _as_the_current(device: torch.device) -> AbstractContextManager[object]:
    """Make it the current device, by way of which torch sends objects."""
    return nullcontext() if device.index is None else torch.get_device_module(device).device(device)


def pooled(symptoms: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Each symptom that some rank has, the loss first."""
    found = dict.fromkeys(symptom for own in symptoms for symptom in own)
    return tuple(sorted(found, key=lambda symptom: (symptom != LOSS, symptom != GRADIENTS)))
