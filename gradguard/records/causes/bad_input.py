"""The batch held a NaN or an infinity."""

from __future__ import annotations

from gradguard.records.causes.cause import Cause, root_of
from gradguard.records.incident import Incident


class BadInput(Cause):
    name = "input"
    label = "Bad input"
    meaning = "The batch held values that are not finite."
    befalls_any_weights = True

    def is_shown_by(self, incident: Incident) -> bool:
        return root_of(incident).phase == "input"

    def lead(self, incident: Incident) -> str:
        return "bad input"

    def advice(self, incident: Incident) -> str:
        root = root_of(incident)
        name = root.input or "the batch"
        if root.rows_are_samples is False:
            return f"fill in or mask the values of {name} that are not finite"
        listed = "; `gradguard report` lists their dataset indices" if root.dataset_indices else ""
        return f"clean or drop the samples in which {name} is not finite{listed}"
