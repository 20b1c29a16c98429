"""What a cause is. Each has a file here, and a place in the list in `__init__.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod

from gradguard.records.incident import Culprit, Incident


class Cause(ABC):
    """A kind of fault, with all that the console, the advice and the dashboard say of it."""

    name: str
    """As `incident.cause` gives it."""
    label: str
    """Two or three words, for the dashboard."""
    meaning: str
    """One sentence, for the dashboard."""
    befalls_any_weights = False
    """Whether it would have happened to any weights, so that no divergence can be to blame."""

    def is_shown_by(self, incident: Incident) -> bool:
        """Whether the step's own culprits and symptoms show this cause. There may be no culprits: see `root_of`."""
        return False

    def lead(self, incident: Incident) -> str | None:
        """What `gave` the symptoms, in the console's headline."""
        return None

    def details(self, incident: Incident) -> list[str]:
        """Lines for the console, about what the culprits do not show."""
        return []

    @abstractmethod
    def advice(self, incident: Incident) -> str:
        """What to do about it, in a sentence."""


def root_of(incident: Incident) -> Culprit:
    """The first culprit, or a nameless one that advice can still speak of."""
    return incident.culprits[0] if incident.culprits else Culprit("forward", op="the op")


def op_of(culprit: Culprit) -> str:
    """The name that an op and its in-place form share."""
    return (culprit.op or "").rstrip("_")
