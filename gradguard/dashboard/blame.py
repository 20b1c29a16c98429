"""Which site of a run to fix first, and which incidents only follow from an earlier one."""

from __future__ import annotations

from dataclasses import dataclass

from gradguard.dashboard.records import IncidentRecord
from gradguard.dashboard.runs import IncidentEntry, LoggedRun
from gradguard.records.incident import DAMAGE

_GRAVEST_FIRST = ("rolled_back", "skipped", "observed", "repaired")


@dataclass(frozen=True)
class Blame:
    """The site that the page tells the user to fix first."""

    place: str
    entry: IncidentEntry | None
    """The incident that explains it best. None if only a count has carried over from an earlier launch."""


def fix_first(run: LoggedRun) -> Blame | None:
    """The site that poisoned or halted a run, or else the one with most steps of the gravest action.

    Lost steps matter more than repaired ones, however many of those there are.
    """
    if run.began_poisoned:  # the fault lies in a launch that is not here
        return None
    if fatal := run.poisoning or run.halt:
        return Blame(fatal.record.place, fatal)
    by_place = run.counts.by_place
    for action in _GRAVEST_FIRST:
        if steps := {place: counts[action] for place, counts in by_place.items() if counts[action]}:
            place = max(steps, key=steps.__getitem__)
            return Blame(place, _best_entry(run, place, action))
    return None


def _best_entry(run: LoggedRun, place: str, action: str) -> IncidentEntry | None:
    """The incident to show for a site: one with this action if there is any, and of those one stored in full."""
    here = (entry for entry in run.standing if place in entry.record.places)
    return max(here, key=lambda entry: (entry.record.action == action, is_detailed(entry.record)), default=None)


def is_aftermath(run: LoggedRun, entry: IncidentEntry) -> bool:
    """Whether an incident only follows from poisoned weights, which make every op that reads them fail."""
    follows_poisoning = run.poisoning is not None and entry.position > run.poisoning.position
    is_later = run.began_poisoned or follows_poisoning
    return is_later and not entry.record.symptoms.isdisjoint(DAMAGE)


def is_detailed(record: IncidentRecord) -> bool:
    """Whether an incident has any of the details that repeats are stored without."""
    incident = record.incident
    has_evidence = any(culprit.get("excerpt") or culprit.get("element_map") for culprit in incident["culprits"])
    return has_evidence or any(incident.get(key) for key in ("path", "fix", "growth"))
