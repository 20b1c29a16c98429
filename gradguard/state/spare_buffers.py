"""Earlier values of buffers that a finite step has turned non-finite.

Such a value may be a gap that the user's code expects, so it stays. Only if steps then keep failing does it go back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.state.literals import Kinds
from gradguard.state.placeholders import Placeholders
from gradguard.state.snapshots import SavedBuffer

_SKIPS = 2
"""In a row. One may be chance, but a spoiled buffer fails every step that reads it."""
_STEPS_TO_KEEP = 16
"""If this many have been taken, the code can live with the value."""


class SpareBuffers:
    """Holds those values until steps are stuck, or have shown that they can go on."""

    def __init__(self, placeholders: Placeholders) -> None:
        self._placeholders = placeholders
        self.saved: dict[Hashable, SavedBuffer] = {}
        self._taken = 0
        self._skips = Counter[Hashable]()

    def keep(self, buffers: Iterable[SavedBuffer]) -> None:
        """Hold on to these, but for those whose new values are the user's own."""
        for saved in buffers:
            if not self._placeholders.explain(saved, Kinds.MINUS_INF):  # a mask, or the logarithm of 0
                self.saved[saved.key] = saved
                self._taken = 0

    def count(self, optimizer: Hashable, was_skipped: bool) -> list[SavedBuffer]:
        """Count a step that has ended, and put spoiled buffers back if steps are stuck.

        Call it only if any are saved. Returns those that it has put back.
        """
        self._taken += not was_skipped
        self._skips[optimizer] = self._skips[optimizer] + 1 if was_skipped else 0
        is_stuck = self._skips[optimizer] >= _SKIPS
        spoiled = [*filter(_is_still_spoiled, self.saved.values())] if is_stuck else []
        for saved in spoiled:
            saved.restore()
            self._placeholders.forget(saved)
        if is_stuck or self._taken > _STEPS_TO_KEEP:
            self.saved.clear()
            self._skips.clear()
        return spoiled


def _is_still_spoiled(saved: SavedBuffer) -> bool:
    return not all_finite([_torch.local_part(saved.current)])
