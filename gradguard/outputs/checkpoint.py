"""The guard's part of a checkpoint. Primitives only, so that it loads with `weights_only` and without gradguard.

Checkpoints get published, so source and the values of batches stay in the incident log, from which a resume takes them.
"""

from __future__ import annotations

import os
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from gradguard.core.history import History
from gradguard.diagnosis.sites import fingerprint_of
from gradguard.outputs import incident_log
from gradguard.records.errors import GuardWarning
from gradguard.records.incident import Incident, Site, Swap
from gradguard.records.progress import Cursor
from gradguard.repair.plan import Plan
from gradguard.rules import RULES

FORMAT = 1
_LATEST_REPEATS = 100


def to_state(history: History) -> dict[str, Any]:
    counts, norms = history.counts, [[index, list(each)] for index, each in history.recent_norms.items() if each]
    incidents = history.incidents(_LATEST_REPEATS)
    if history.log_folders:
        incidents = tuple(map(_publishable, incidents))
    return {
        "format": FORMAT,
        "sites": [_site_record(history, site) for site in dict.fromkeys([*history.swaps, *history.plan.sites])],
        "is_compiled": history.is_compiled,
        "totals": dict(counts.totals),
        "repaired": dict(counts.repaired),
        "by_place": {place: dict(own) for place, own in counts.by_place.items()},
        "seconds": [counts.guard_seconds, counts.total_seconds],
        "reproducers": history.reproducers,
        **({"cursor": asdict(history.cursor)} if history.cursor else {}),
        "incidents": [*map(incident_log.to_record, incidents)],
        **({"log_folders": history.log_folders} if history.log_folders else {}),
        **({"tests_gradients": True} if history.tests_gradients else {}),
        **({"recent_norms": norms} if norms else {}),
        **({"lr_factor": history.lr_factor} if history.lr_factor != 1 else {}),
    }


def _publishable(incident: Incident) -> Incident:
    incident = incident_log.without_source(incident)
    culprits = tuple(replace(each, operands=(), element_map=None) for each in incident.culprits)
    reason = incident.reason if incident.action == "repaired" else ""  # any other may quote the user's exception
    return replace(incident, culprits=culprits, reason=reason, unscaled_input="")


def _site_record(history: History, site: Site) -> dict[str, Any]:
    swap = history.swaps.get(site)
    return {
        "site": asdict(site),
        "source": history.fingerprints.get(site, ""),
        "uses": [use.name for rule in RULES for use in rule.uses if site in history.plan[use]],
        "swap": swap
        and {"rules": sorted(swap.rules), "mended_steps": swap.mended_steps, "place": history.place_of[site]},
    }


def from_state(state: dict[str, Any]) -> History:
    if state.get("format", 0) > FORMAT:
        raise ValueError(
            f"this checkpoint's GradGuard state has format {state['format']}, and this release reads up to {FORMAT}: "
            "upgrade gradguard, or resume without the callback"
        )
    history, uses = History(), {use.name: use for rule in RULES for use in rule.uses}
    for record in state["sites"]:
        site = Site(**record["site"])
        history.plan |= Plan(frozenset((uses[name], site) for name in record["uses"]))
        history.fingerprints[site] = record["source"]
        if swap := record["swap"]:
            history.swaps[site], history.place_of[site] = (
                Swap(site, set(swap["rules"]), swap["mended_steps"]),
                swap["place"],
            )
    counts = history.counts
    counts.totals, counts.repaired = Counter(state["totals"]), Counter(state["repaired"])
    counts.by_place.update({place: Counter(own) for place, own in state["by_place"].items()})
    counts.guard_seconds, counts.total_seconds = state["seconds"]
    history.is_compiled, history.reproducers = state["is_compiled"], state["reproducers"]
    history.tests_gradients = state.get("tests_gradients", False)
    history.lr_factor = state.get("lr_factor", 1.0)
    for index, norms in state.get("recent_norms", ()):
        history.recent_norms[index].extend(norms)
    history.cursor = Cursor(**state["cursor"]) if state.get("cursor") else None
    history.log_folders = list(state.get("log_folders", ()))
    in_full = _logged_in(history.log_folders) if state["incidents"] else {}
    for incident in map(incident_log.from_record, state["incidents"]):
        history.add(in_full.get(incident, incident))
    return history


def _logged_in(folders: list[str]) -> dict[Incident, Incident]:
    """By what a checkpoint keeps of them. The run may have moved to a machine that lacks those folders."""
    found: dict[Incident, Incident] = {}
    for folder in filter(os.path.isdir, folders):
        with suppress(OSError, ValueError):
            found |= {_publishable(each): each for each in incident_log.read(folder)}
    return found


def stale_sites(history: History) -> set[Site]:
    """The sites whose source has changed since they were swapped, each swap with a notice."""
    stale = {site for site, fingerprint in history.fingerprints.items() if fingerprint != fingerprint_of(site)}
    for site in sorted(stale & history.swaps.keys(), key=str):
        warnings.warn(f"GradGuard dropped the swap of {site}: its source has changed.", GuardWarning, stacklevel=1)
    return stale
