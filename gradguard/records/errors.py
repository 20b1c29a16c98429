"""What the guard raises and warns of."""

from __future__ import annotations

import traceback
import warnings

from gradguard.records.incident import Incident

_LONGEST_HEADLINE = 200


class TrainingHalted(RuntimeError):
    """The policy left no action for an incident. The message says whether the weights are fit to go on from."""

    def __init__(self, message: str, incident: Incident | None = None) -> None:
        super().__init__(message)
        self.incident = incident


class GuardWarning(UserWarning):
    """Something the user should know that is not an incident."""


def warn_of(error: str) -> None:
    """Tell the user of an error in the guard, after which it goes on."""
    warnings.warn(f"GradGuard could not examine a step as usual: {error}", GuardWarning, stacklevel=1)


def is_the_guards_own(error: Exception) -> bool:
    """Whether an exception has passed through none of the user's code."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return all(module.startswith("gradguard.") for module in modules)


def headline_of(error: Exception) -> str:
    """An exception's type and first line, short enough for a reason."""
    message = str(error).partition("\n")[0][:_LONGEST_HEADLINE]
    return f"{type(error).__name__}: {message}"
