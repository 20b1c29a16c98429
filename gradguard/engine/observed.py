"""Recognise a non-finite loss that was diagnosed before, so that observing it again costs no replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

from gradguard.incident import Incident
from gradguard.ops import all_finite
from gradguard.state.batches import named_tensors
from gradguard.state.window import Loss

_REDIAGNOSE_EVERY = 10  # two causes can look alike


class ObservedLosses:
    def __init__(self) -> None:
        self._incidents: dict[Hashable, Incident] = {}
        self._repeats = Counter[Hashable]()

    def recall(self, signature: Hashable) -> Incident | None:
        self._repeats[signature] += 1
        return self._incidents.get(signature) if self._repeats[signature] % _REDIAGNOSE_EVERY else None

    def remember(self, signature: Hashable, incident: Incident) -> None:
        self._incidents[signature] = incident


def signature_of(losses: list[Loss], batches: list[Any]) -> tuple[bool, frozenset[str]] | None:
    """Whether the loss is NaN or infinite, and which inputs are not finite."""
    try:
        is_nan = any(bool(loss.isnan().any()) for loss in losses if loss is not None)
        inputs = (named for batch in batches for named in named_tensors(batch))
        return is_nan, frozenset(path for path, tensor in inputs if not all_finite(tensor))
    except RuntimeError:  # such as no memory; the other ranks still wait for an answer
        return None
