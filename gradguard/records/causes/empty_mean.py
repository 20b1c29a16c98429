"""An average was taken over no elements."""

from __future__ import annotations

from gradguard.records.causes.cause import Cause, root_of
from gradguard.records.incident import Incident


class EmptyMean(Cause):
    name = "empty"
    label = "Mean over nothing"
    meaning = "An average was taken over no elements."
    befalls_any_weights = True

    def is_shown_by(self, incident: Incident) -> bool:
        if any(culprit.emptiness for culprit in incident.culprits):
            return True
        return root_of(incident).fault == "empty" and not incident.underflow

    def lead(self, incident: Incident) -> str:
        return "a mean over nothing"

    def advice(self, incident: Incident) -> str:
        return "this averages over no elements: sum, then divide by `count.clamp(min=1)`, or leave such batches out"
