"""Under manual optimization, what an optimizer's step does to state other than its weights.

A replay for a later optimizer does not take that step again, and so must repeat what its hooks did. It must repeat no
more than that: what `training_step` had recorded before the step is of the failed pass, and the replay makes its own.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from gradguard._torch import local_part, without_function_modes
from gradguard.state.edited_weights import SavedWeight
from gradguard.state.python.leaf_gradients import LeafGradient
from gradguard.state.python.snapshot import redo
from gradguard.state.snapshots import Saved, SavedBuffer, Snapshot
from gradguard.state.step_record import StepRecord
from gradguard.state.structure import Structure


class Effects:
    """Records the changes to buffers, metrics, logged values and Python state. It does not wait for the device."""

    def __init__(self, record: StepRecord) -> None:
        self._record = record
        self.start_over()

    def start_over(self) -> None:
        """Forget the changes so far, since a replay makes those by itself."""
        self._state = self._record.snapshot()
        self._python = self._record.python.now()

    def so_far(self, state: Snapshot) -> Callable[[], None]:
        """A function that makes the changes again. `state` is a snapshot of this moment."""
        state_before = self._state
        python_before = self._python
        python_after = python_before.again(may_wait=False)

        def repeat() -> None:
            with without_function_modes():
                earlier = {piece.key: piece for piece in state_before.pieces}
                changed = [piece for piece in state.pieces if _may_differ(earlier.get(piece.key), piece)]
            Snapshot(changed).restore()
            with without_function_modes():
                changes = python_before.changes(python_after)
                redo(change for change in changes if not isinstance(change.before, LeafGradient))

        return repeat


def _may_differ(before: Saved | None, after: Saved) -> bool:
    if before is None or before.stamp != after.stamp or isinstance(after, SavedWeight | Structure):
        return True
    if not (isinstance(before, SavedBuffer) and isinstance(after, SavedBuffer)):
        return False
    # An edit through `.data` leaves the stamp as it was.
    old = local_part(before.copy)
    new = local_part(after.copy)
    if old is None or new is None or old.shape != new.shape or old.layout is not torch.strided:
        return True
    return not ((old == new) | (old.isnan() & new.isnan())).all()
