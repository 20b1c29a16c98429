"""The vote across ranks. Every rank makes the same calls in the same order, whatever it found itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class RankFailed(RuntimeError):
    """The guard met an error on some rank, and all ranks give up together."""


@dataclass(frozen=True)
class _Failure:
    error: str


class Ranks:
    """The processes that train one model. With one process, nothing is communicated."""

    def __init__(self, together: bool = False) -> None:
        joined = together and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        # A group of its own, on the host: a vote never waits for a device, nor mixes with the model's collectives.
        self._group: Any = dist.new_group(backend="gloo") if self.size > 1 else None

    def total(self, values: list[float]) -> list[float]:
        """The sums over all ranks, in one collective."""
        if self.size == 1:
            return values
        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def gather(self, value: T) -> list[T]:
        """Each rank's value. Raises `RankFailed` if a rank answered with `fail`."""
        values = self._exchange(value)
        for rank, each in enumerate(values):
            if isinstance(each, _Failure):
                raise RankFailed(f"on rank {rank}: {each.error}")
        return values

    def fail(self, error: Exception) -> RankFailed:
        """Answer the other ranks' next `gather` with this error. Returns what they raise."""
        try:
            self.gather(_Failure(repr(error)))
        except RankFailed as failure:
            return failure
        raise AssertionError("a failure always comes back")

    def _exchange(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values
