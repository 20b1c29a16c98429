"""What Lightning's entry points call. It runs in every Trainer where gradguard is installed, so it imports little."""

from __future__ import annotations

from typing import Any

from gradguard.loops.request import requested


def callbacks() -> list[Any]:
    """The callbacks to add to a Trainer: none, of which Lightning says nothing, unless under `gradguard run`."""
    if (request := requested()) is None:
        return []
    from gradguard.callbacks.requested import GradGuardOnRequest

    return [GradGuardOnRequest(request)]
