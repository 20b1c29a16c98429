"""Keep a bad batch out of what the user's `on_train_batch_end` hooks carry on, such as a moving average."""

from __future__ import annotations

from typing import Any

from gradguard.state.python import withdrawal
from gradguard.state.python.code import is_a_frameworks
from gradguard.state.python.finder import Depth, Finder
from gradguard.state.python.pieces import Change
from gradguard.state.python.snapshot import PythonState, undo


def has_users_hook(trainer: Any, name: str) -> bool:
    """Whether the module or a callback has a hook of this name that is not a framework's own."""
    hooks = (getattr(owner, name) for owner in (trainer.lightning_module, *trainer.callbacks))
    return any(callable(hook) and not is_a_frameworks(getattr(hook, "__module__", None)) for hook in hooks)


class HooksState:
    """Python state as it was before the hooks first saw a bad batch of the running step.

    They see its NaN loss all the same; what they make of it is taken back afterwards.
    """

    def __init__(self) -> None:
        self._saved: PythonState | None = None
        self._bad_starts: list[Change] = []
        """Changes from None to a non-finite value, as of an average whose first batch was bad."""

    @property
    def is_saved(self) -> bool:
        return self._saved is not None

    def save(self, finder: Finder) -> None:
        """Take the snapshot, unless an earlier batch of the step has."""
        self._saved = self._saved or finder.snapshot((), Depth.LEARNING)

    def take_back_bad_values(self) -> None:
        """Undo the writes that left non-finite values. Call once the hooks have seen the step's last batch."""
        saved = self._saved
        self._saved = None
        if saved is not None:
            changes = withdrawal.outside_the_data(saved.changes())
            undo(filter(withdrawal.brings_a_bad_value, changes))
            self._bad_starts = [*filter(withdrawal.starts_with_a_nan, changes)]

    def take_back_bad_starts(self) -> None:
        """Put None back where such a value still stands.

        Call just before the hooks run again. Until then other code may read the NaN, and not expect None.
        """
        starts = self._bad_starts
        self._bad_starts = []
        undo(change for change in starts if change.after.again().value is change.after.value)
