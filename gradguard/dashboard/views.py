"""The JSON that the page draws: the list of runs, one run, and one incident."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from gradguard.dashboard.blame import fix_first, is_aftermath, is_detailed
from gradguard.dashboard.records import Folder
from gradguard.dashboard.reproducers import Reproducers
from gradguard.dashboard.runs import IncidentEntry, LoggedRun
from gradguard.dashboard.series import as_json, thinned
from gradguard.records.causes import cause_named
from gradguard.records.causes.unknown import Unknown

CURVE_BUCKETS = 1000
SHARE_BUCKETS = 100


def overview(folders: Mapping[str, Folder], runs: Iterable[LoggedRun]) -> dict[str, Any]:
    """A summary of each run, and what could not be read."""
    problems = [(name, folder.refusal) for name, folder in folders.items() if folder.refusal]
    problems += [
        (name, f"{folder.damaged:,} damaged record(s) could not be read, so incidents may be missing.")
        for name, folder in folders.items()
        if folder.damaged
    ]
    return {
        "runs": [_summary(run) for run in runs],
        "problems": [{"folder": name, "message": message} for name, message in sorted(problems)],
    }


def run_view(run: LoggedRun) -> dict[str, Any]:
    """One run: its summary, its curves, its sites with the most steps first, and a row for each incident."""
    by_place = run.counts.by_place
    incident_places = (place for entry in run.entries for place in entry.record.places)
    places = list(dict.fromkeys([*by_place, *incident_places]))
    steps = {place: dict(by_place.get(place, {})) for place in places}
    places.sort(key=lambda place: -sum(steps[place].values()))
    site_of = {place: position for position, place in enumerate(places)}
    return {
        **_summary(run),
        "curves": curves_view(run),
        "sites": [
            {"place": place, "steps": steps[place], "shares": as_json(thinned(run.shares(place), SHARE_BUCKETS))}
            for place in places
        ],
        "incidents": [_incident_row(run, entry, site_of) for entry in run.entries],
    }


def _incident_row(run: LoggedRun, entry: IncidentEntry, site_of: dict[str, int]) -> dict[str, Any]:
    """What the list, the filters and the charts need of an incident. A site is given by its position in `sites`."""
    record = entry.record
    return {
        "step": record.step,
        "optimizer_step": record.incident["step"],
        "action": record.action,
        "fidelity": record.incident.get("fidelity"),
        "site": site_of[record.place],
        "sites": [site_of[place] for place in record.places],
        "modules": record.modules,
        "rank": record.rank,
        "redone": entry.redone,
        "detailed": is_detailed(record),
        "aftermath": is_aftermath(run, entry),
    }


def curves_view(run: LoggedRun, first: float = -math.inf, last: float = math.inf) -> dict[str, Any]:
    """The loss and the gradient norm between two steps, thinned for a chart."""
    curves = {"loss": run.loss, "gradient_norm": run.gradient_norm}
    return {name: as_json(thinned(curve.between(first, last), CURVE_BUCKETS)) for name, curve in curves.items()}


def incident_view(entry: IncidentEntry, reproducers: Reproducers) -> dict[str, Any]:
    """One incident in full, with its advice and the command that replays it."""
    record = entry.record
    replay = reproducers.replay_for(entry)
    return {
        **record.incident,
        "place": record.place,
        "places": record.places,
        "cause_text": _cause_text(record.incident),
        "advice": record.advice,
        "cwd": record.cwd,
        "command": replay and replay.command,
        "replay": replay and {"position": replay.entry.position, "is_found": replay.is_found},
    }


def _cause_text(incident: dict[str, Any]) -> dict[str, str] | None:
    """The label and the meaning of an incident's cause, from the table of causes. None if the cause is unknown."""
    name = incident.get("cause")  # an older log has none
    if not name or name == Unknown.name:
        return None
    cause = cause_named(name)
    if cause.name != name:  # from a later release
        return {"label": name, "meaning": ""}
    return {"label": cause.label, "meaning": cause.meaning}


def _summary(run: LoggedRun) -> dict[str, Any]:
    """What the table of runs and the verdict say of a run."""
    progress = run.last_progress
    counts = run.counts
    halt = run.halt
    return {
        "id": run.id,
        "folder": run.folder,
        "last_folder": run.last.folder,
        "attempt": run.attempt,
        "cwd": run.last.records[-1].cwd,
        "revision": sum(len(launch.records) for launch in run.launches),
        "started": run.first.began,
        "updated": run.last.updated,
        "state": run.last.state_at(time.time()),
        "error": progress.error if progress else "",
        "first_step": min(launch.first_step for launch in run.launches),
        "last_step": run.last.records[-1].step,
        "furthest_step": max(launch.records[-1].step for launch in run.launches),
        "resumes": len(run.launches) - 1,
        "lacks_beginning": run.lacks_beginning,
        "incident_count": len(run.entries),
        "totals": dict(counts.totals),
        "repaired": dict(counts.repaired),
        "guard_seconds": progress.guard_seconds if progress else 0,
        "total_seconds": progress.total_seconds if progress else 0,
        "halted_at": halt and halt.record.step,
        "halt_reason": halt and halt.record.incident.get("reason"),
        "poisoned_at": run.poisoned_at,
        "fix_first": _fix_first(run),
    }


def _fix_first(run: LoggedRun) -> dict[str, Any] | None:
    blame = fix_first(run)
    if blame is None:
        return None
    incident = blame.entry.record.incident if blame.entry else {}
    return {
        "place": blame.place,
        "position": blame.entry and blame.entry.position,
        "cause": incident.get("cause"),
        "cause_text": _cause_text(incident),
        "fails_at": _fails_at(incident, blame.place),
    }


def _fails_at(incident: dict[str, Any], place: str) -> dict[str, Any] | None:
    """If this place is an input, which has no line of its own, the line of the first op that met its bad value."""
    if not place.startswith("input"):
        return None
    for culprit in incident.get("culprits", ()):
        if culprit.get("file") and culprit.get("origin") == place:
            return {"file": culprit["file"], "line": culprit["line"]}
    return None
