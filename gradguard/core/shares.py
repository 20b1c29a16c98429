"""How much of each site was bad, kept for the charts: the largest share between one sampled step and the next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from gradguard.records.incident import Culprit
from gradguard.records.progress import Share
from gradguard.state.batches import named_tensors
from gradguard.tensors import is_dense_float, non_finite


class Shares:
    def __init__(self) -> None:
        self._settled: list[Share] = []
        self._largest: dict[str, Share] = {}
        self._measured: set[str] = set()

    def add(self, step: int, shares: Mapping[str, float]) -> None:
        for place, share in shares.items():
            if share > (self._largest[place].share if place in self._largest else 0):
                self._largest[place] = Share(step, place, share)

    def add_inputs(self, step: int, places: Collection[str], batches: Callable[[], list[Any]]) -> None:
        """Measure the inputs at these places, which a swap downstream cannot. Once for each point, as it is slow."""
        if self._measured.issuperset(places):
            return
        self._measured.update(places)
        with suppress(Exception):  # a chart is not worth a step
            for path, tensor in (named for batch in batches() for named in named_tensors(batch)):
                place = Culprit("input", input=path).place
                if place in places and is_dense_float(tensor) and (bad := non_finite(tensor)) is not None:
                    self.add(step, {place: int(bad.count_nonzero()) / bad.numel()})

    def settle(self) -> None:
        """Close the stretch of steps that ends at a chart point."""
        self._settled += self._largest.values()
        self._largest = {}
        self._measured = set()

    def take(self) -> tuple[Share, ...]:
        """Those that have not been reported yet."""
        self.settle()
        taken = tuple(self._settled)
        self._settled = []
        return taken
