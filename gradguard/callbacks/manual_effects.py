"""Under manual optimization, what an optimizer's step does to state other than its weights.

A replay for a later optimizer does not take that step again, and so must repeat what its hooks did. It must repeat no
more than that: what `training_step` had recorded before the step is of the failed pass, and the replay makes its own.
"""

from __future__ import annotations

from collections.abc import Callable

from gradguard._torch import without_function_modes
from gradguard.state.python.leaf_gradients import LeafGradient
from gradguard.state.python.snapshot import redo
from gradguard.state.snapshots import Snapshot
from gradguard.state.step_record import StepRecord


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
                changed = state.edits_since(state_before)
            changed.restore()
            with without_function_modes():
                changes = python_before.changes(python_after)
                redo(change for change in changes if not isinstance(change.before, LeafGradient))

        return repeat
