"""Notice that training changes the weights while the guard has yet to see a step, so that the user can be told."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from gradguard.state.edited_weights import Checksums

BYPASSED = "its weights change with no call of the optimizer's `step`, as under SAM's `first_step` and `second_step`"

# In passes. Most runs have stepped before the first look, and each look waits for the device.
_FIRST_LOOK = 3
_LAST_LOOK = 512
_ENOUGH_CHANGES = 4  # SAM moves the weights once or twice before its first step


class UnguardedUpdates:
    """Watches the first and the last trained weight from pass to pass."""

    def __init__(self) -> None:
        self._passes = 0
        self._changes = 0
        self._checksums: Checksums | None = None

    def show_now(self, weights: Callable[[], list[Tensor]]) -> bool:
        """Whether to tell the user now, which is true at most once. Call once for each pass, until the first step."""
        self._passes += 1
        if not _FIRST_LOOK <= self._passes <= _LAST_LOOK or self._changes >= _ENOUGH_CHANGES:
            self._checksums = None
            return False
        if self._checksums and self._checksums.changed():
            self._changes += 1
        trained = [weight for weight in weights() if weight.requires_grad]
        self._checksums = Checksums(trained[:1] + trained[-1:])
        return self._changes == _ENOUGH_CHANGES
