"""Notice that training changes the weights while the guard has yet to see a step, so that the user can be told."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from gradguard.state.edited_weights import Checksums

BYPASSED = "its weights change with no call of the optimizer's `step`, as under SAM's `first_step` and `second_step`"

_FIRST_LOOK, _LAST_LOOK = 3, 512  # most runs have stepped before the first, and each look waits for the device
_ENOUGH_CHANGES = 4  # SAM moves the weights once or twice before its first step


class UnguardedUpdates:
    def __init__(self) -> None:
        self._passes = 0
        self._changes = 0
        self._checksums: Checksums | None = None

    def show_now(self, weights: Callable[[], list[Tensor]]) -> bool:
        """Call once for each pass, until the first step. It is true only once."""
        self._passes += 1
        if not _FIRST_LOOK <= self._passes <= _LAST_LOOK or self._changes >= _ENOUGH_CHANGES:
            self._checksums = None
            return False
        self._changes += bool(self._checksums and self._checksums.changed())
        trained = [each for each in weights() if each.requires_grad]
        self._checksums = Checksums(trained[:1] + trained[-1:])
        return self._changes == _ENOUGH_CHANGES
