"""The fault did not come back on a replay, and so left no culprits. The search for a repair notices that."""

from __future__ import annotations

from gradguard.records.causes.cause import Cause
from gradguard.records.incident import Incident


class Transient(Cause):
    name = "transient"
    label = "Transient fault"
    meaning = "The fault did not come back when the step was run again."
    befalls_any_weights = True

    def lead(self, incident: Incident) -> str:
        return "a passing fault"

    def advice(self, incident: Incident) -> str:
        return "if it recurs, look for randomness that torch does not seed, uninitialized memory, or faulty hardware"
