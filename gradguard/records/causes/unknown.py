"""No cause was shown, or the log is from before causes were stored."""

from __future__ import annotations

from gradguard.records.causes.cause import Cause, root_of
from gradguard.records.incident import SPIKE, UNKNOWN_SITE, WEIGHTS, Incident

_FIND_THE_WRITER = (
    "find what wrote to the weights: an earlier incident, the optimizer, or code that loads or edits them"
)


class Unknown(Cause):
    name = "unknown"
    label = "Unknown"
    meaning = "Nothing shows what kind of fault this is."

    def advice(self, incident: Incident) -> str:
        if WEIGHTS in incident.symptoms:
            return _FIND_THE_WRITER
        if SPIKE in incident.symptoms:
            return "look at this step's batch; if spikes recur, clip the gradients"
        root = root_of(incident)
        if root.phase == "input":
            return f"check the values of {root.input or 'the batch'} that are not finite"
        if incident.culprits:
            return f"check what `{root.op}` is given, such as buffers and constants, and what it does with that"
        if incident.place != UNKNOWN_SITE:  # a check's own symptom, which no op made
            return "look at this step's batch, and at the reason above"
        if not incident.replays:
            return "the step was not replayed, so no op is known; `torch.autograd.detect_anomaly` can find it"
        return "check gradient hooks, and any other code that writes to the gradients or the loss"
