"""The JSON that the page draws: the list of runs, one run, and one incident."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from gradguard.dashboard.records import Folder
from gradguard.dashboard.runs import Run
from gradguard.dashboard.series import as_json, thinned

CURVE_BUCKETS = 1000
SHARE_BUCKETS = 100


def overview(folders: Mapping[str, Folder], runs: Iterable[Run]) -> dict[str, Any]:
    problems = [(name, each.refusal) for name, each in folders.items() if each.refusal]
    problems += [
        (name, f"{each.damaged:,} damaged record(s) could not be read, so incidents may be missing.")
        for name, each in folders.items()
        if each.damaged
    ]
    return {
        "runs": [_summary(each) for each in runs],
        "problems": [{"folder": name, "message": message} for name, message in sorted(problems)],
    }


def run_view(run: Run) -> dict[str, Any]:
    by_place = run.counts.by_place
    places = list(dict.fromkeys([*by_place, *(each.record.place for each in run.entries)]))
    steps = {place: dict(by_place.get(place, {})) for place in places}
    places.sort(key=lambda place: -sum(steps[place].values()))
    site_of = {place: position for position, place in enumerate(places)}
    return {
        **_summary(run),
        "cwd": run.last_record.cwd,
        "curves": curves_view(run),
        "sites": [
            {"place": place, "steps": steps[place], "shares": as_json(thinned(run.shares(place), SHARE_BUCKETS))}
            for place in places
        ],
        "incidents": [
            {
                "step": each.record.step,
                "action": each.record.action,
                "fidelity": each.record.incident.get("fidelity"),
                "site": site_of[each.record.place],
                "modules": each.record.modules,
                "rank": each.record.rank,
                "redone": each.redone,
                "detailed": _is_detailed(each.record.incident),
            }
            for each in run.entries
        ],
    }


def curves_view(run: Run, first: float = -math.inf, last: float = math.inf) -> dict[str, Any]:
    curves = {"loss": run.loss, "gradient_norm": run.gradient_norm}
    return {name: as_json(thinned(each.between(first, last), CURVE_BUCKETS)) for name, each in curves.items()}


def incident_view(run: Run, position: int) -> dict[str, Any]:
    record = run.entries[position].record
    command = replay_command(path) if (path := record.incident.get("reproducer")) else None
    return {**record.incident, "place": record.place, "advice": record.advice, "cwd": record.cwd, "command": command}


def replay_command(path: str) -> str:
    return shlex.join(["gradguard", "replay", f"./{path}" if path.startswith("-") else path])


def _summary(run: Run) -> dict[str, Any]:
    progress, counts = run.last_progress, run.counts
    standing = [each.record for each in run.entries if not each.redone]
    halt = next((each for each in run.launches[-1].incidents[-1:] if each.action == "halted"), None)
    # An observed step is taken as it is, which only a bad gradient or buffer makes harmful.
    harmless = {"loss", "spike"}
    poisoned = (each for each in standing if each.action == "observed" and set(each.incident["symptoms"]) - harmless)
    return {
        "id": run.id,
        "folder": run.folder,
        "attempt": run.attempt,
        "revision": sum(len(each.records) for each in run.launches),
        "started": run.launches[0].records[0].time,
        "updated": run.last_record.time,
        "first_step": min(each.first_step for each in run.launches),
        "last_step": run.last_record.step,
        "resumes": len(run.launches) - 1,
        "incident_count": len(run.entries),
        "totals": dict(counts.totals),
        "repaired": dict(counts.repaired),
        "guard_seconds": progress.guard_seconds if progress else 0,
        "total_seconds": progress.total_seconds if progress else 0,
        "halted_at": halt.step if halt else None,
        "poisoned_at": next((each.step for each in poisoned), None),
    }


def _is_detailed(incident: dict[str, Any]) -> bool:
    has_evidence = any(each.get("excerpt") or each.get("element_map") for each in incident["culprits"])
    return has_evidence or bool(incident.get("path") or incident.get("fix"))
