"""The guard's part of a checkpoint. Primitives only, so that it loads with `weights_only` and without gradguard.

Checkpoints get published, so source and the values of batches stay in the incident log, from which a resume takes them.
"""

from __future__ import annotations

import os
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gradguard.core.history import History
from gradguard.diagnosis.sites import fingerprint_of
from gradguard.outputs import checkpoint_state, incident_log
from gradguard.outputs.checkpoint_state import CheckpointState, StoredSite, StoredSwap, refuse_as_damaged
from gradguard.records.errors import GuardWarning
from gradguard.records.incident import Incident, Site, Swap
from gradguard.records.progress import Counts
from gradguard.repair.plan import Plan
from gradguard.rules import RULES

_LATEST_REPEATS = 100


def to_state(history: History) -> dict[str, Any]:
    """What a checkpoint keeps of a history."""
    counts = history.counts
    sites = dict.fromkeys([*history.swaps, *history.plan.sites])
    incidents = history.incidents(_LATEST_REPEATS)
    if history.log_folders:
        incidents = tuple(map(_publishable, incidents))
    state = CheckpointState(
        format=checkpoint_state.FORMAT,
        sites=[_stored_site(history, site) for site in sites],
        is_compiled=history.is_compiled,
        totals=counts.totals,
        repaired=counts.repaired,
        by_place={place: dict(outcomes) for place, outcomes in counts.by_place.items()},
        seconds=(counts.guard_seconds, counts.total_seconds),
        reproducers=history.reproducers,
        cursor=history.cursor,
        incidents=[incident_log.to_record(incident) for incident in incidents],
        log_folders=history.log_folders,
        tests_gradients=history.tests_gradients,
        recent_norms=[(index, list(norms)) for index, norms in history.recent_norms.items() if norms],
        lr_factor=history.lr_factor,
    )
    return checkpoint_state.to_primitives(state)


def _publishable(incident: Incident) -> Incident:
    """The incident without its source and without any value from a batch."""
    incident = incident_log.without_source(incident)
    culprits = tuple(replace(culprit, operands=(), element_map=None) for culprit in incident.culprits)
    reason = incident.reason if incident.action == "repaired" else ""  # any other may quote the user's exception
    return replace(incident, culprits=culprits, reason=reason, unscaled_input="")


def _stored_site(history: History, site: Site) -> StoredSite:
    stored_swap = None
    if swap := history.swaps.get(site):
        stored_swap = StoredSwap(rules=sorted(swap.rules), mended_steps=swap.mended_steps, place=history.place_of[site])
    return StoredSite(
        site=site,
        source=history.fingerprints.get(site, ""),
        uses=[use.name for rule in RULES for use in rule.uses if site in history.plan[use]],
        swap=stored_swap,
    )


def from_state(state: dict[str, Any]) -> History:
    """The history that a checkpoint kept. Raises `ValueError` if the state is damaged or has a newer format."""
    stored = checkpoint_state.from_primitives(state)
    history = History()
    _restore_sites(history, stored.sites)
    _restore_counts(history.counts, stored)
    history.is_compiled = stored.is_compiled
    history.reproducers = stored.reproducers
    history.tests_gradients = stored.tests_gradients
    history.lr_factor = stored.lr_factor
    for index, norms in stored.recent_norms:
        history.recent_norms[index].extend(norms)
    history.cursor = stored.cursor
    history.log_folders = stored.log_folders
    _restore_incidents(history, stored.incidents)
    return history


def _restore_sites(history: History, sites: list[StoredSite]) -> None:
    uses = {use.name: use for rule in RULES for use in rule.uses}
    for position, stored in enumerate(sites):
        if unknown := set(stored.uses) - uses.keys():
            refuse_as_damaged(f"sites.{position}.uses: no rule of this release has the use {min(unknown)!r}")
        site = stored.site
        history.plan |= Plan(frozenset((uses[name], site) for name in stored.uses))
        history.fingerprints[site] = stored.source
        if swap := stored.swap:
            history.swaps[site] = Swap(site, set(swap.rules), swap.mended_steps)
            history.place_of[site] = swap.place


def _restore_counts(counts: Counts, stored: CheckpointState) -> None:
    counts.totals = Counter(stored.totals)
    counts.repaired = Counter(stored.repaired)
    counts.by_place.update({place: Counter(outcomes) for place, outcomes in stored.by_place.items()})
    counts.guard_seconds, counts.total_seconds = stored.seconds


def _restore_incidents(history: History, records: list[dict[str, Any]]) -> None:
    """Add each incident, in full if the history's log folders still hold it."""
    in_full = _logged_in(history.log_folders) if records else {}
    for position, record in enumerate(records):
        try:
            incident = incident_log.from_record(record)
        except incident_log.NewerFormatError:
            raise
        except ValueError as error:
            refuse_as_damaged(f"incidents.{position}: {error}")
        history.add(in_full.get(incident, incident))


def _logged_in(folders: list[str]) -> dict[Incident, Incident]:
    """The incidents in these log folders, by what a checkpoint keeps of them."""
    found: dict[Incident, Incident] = {}
    for folder in filter(os.path.isdir, folders):  # the run may have moved to a machine that lacks them
        with suppress(OSError, ValueError):
            found |= {_publishable(incident): incident for incident in incident_log.read(folder)}
    return found


def stale_sites(history: History) -> set[Site]:
    """The sites whose source has changed since the history noted them. Warns of each that is swapped."""
    stale = {site for site, fingerprint in history.fingerprints.items() if fingerprint != fingerprint_of(site)}
    for site in sorted(stale & history.swaps.keys(), key=str):
        warnings.warn(f"GradGuard dropped the swap of {site}: its source has changed.", GuardWarning, stacklevel=1)
    return stale
