"""What the guard remembers of a run: its swaps, its incidents and its counts. The same on every rank."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradguard.diagnosis.sites import fingerprint_of
from gradguard.records.incident import Culprit, Incident, Site, Swap
from gradguard.records.progress import Counts, Cursor
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import NOTHING, Plan

DETAILED = 3
"""How many incidents with one site and action keep their pictures and source."""
_MAX_DETAILED = 300
_MAX_REPEATS = 10_000
_NORMS = 9
_MOST_FOLDERS = 8


class History:
    """A checkpoint holds it, and it runs on from one `fit` to the next."""

    def __init__(self) -> None:
        self.plan = NOTHING
        """All that repairs have installed."""
        self.swaps: dict[Site, Swap] = {}
        self.place_of: dict[Site, str] = {}
        """The input or the line whose bad value each swap mends."""
        self.fingerprints: dict[Site, str] = {}
        """Of each installed site's source, to tell after a resume whether it has changed."""
        self.counts = Counts()
        self.is_compiled = False
        """Whether the step has compiled code, which a function mode would recompile."""
        self.tests_gradients = False
        """Whether the step's own code looks for NaNs in its gradients, and so may clean them."""
        self.seen = Counter[tuple[str, str]]()
        """Incidents by place and action."""
        self.reproducers = 0
        self.lr_factor = 1.0
        """Of all rollbacks together. The optimizers hold it too, but a sharded checkpoint drops their copy."""
        self.recent_norms = defaultdict[int, deque[float]](partial(deque, maxlen=_NORMS))
        """Of the gradients of steps that were taken, by the optimizer's place among the loop's."""
        self.cursor: Cursor | None = None
        """The records that tell of all this. A guard that goes on from here names them as its origin."""
        self.log_folders: list[str] = []
        """Those that hold its incidents in full, the latest last."""
        self._detailed: list[tuple[int, Incident]] = []
        self._repeats: deque[tuple[int, Incident]] = deque(maxlen=_MAX_REPEATS)
        self._shared: dict[object, tuple[Culprit, ...]] = {}
        self._serial = 0

    @property
    def mends_in_replays(self) -> bool:
        """Whether first passes must run as they are, with no swap at hand."""
        return self.is_compiled or self.tests_gradients

    def incidents(self, latest_repeats: int = _MAX_REPEATS) -> tuple[Incident, ...]:
        """Each site's first incidents, and the latest of the rest."""
        kept = [*self._detailed, *list(self._repeats)[-latest_repeats:]]
        return tuple(incident for _, incident in sorted(kept, key=lambda entry: entry[0]))

    def log_to(self, folder: Path) -> None:
        """Note a folder that later incidents are logged in."""
        self.log_folders = [*dict.fromkeys([*self.log_folders, str(folder)])][-_MOST_FOLDERS:]

    def has_seen(self, place: str) -> bool:
        return any(known == place for known, _ in self.seen)

    def wants_details(self, incident: Incident) -> bool:
        return self.seen[incident.place, incident.action] < DETAILED and len(self._detailed) < _MAX_DETAILED

    def add(self, incident: Incident) -> Incident:
        """Keep an incident, in less detail if it is a repeat. Returns it as it is kept."""
        self._serial += 1
        if self.wants_details(incident):
            self._detailed.append((self._serial, incident))
        else:
            incident = self._lightened(incident)
            self._repeats.append((self._serial, incident))
        self.seen[incident.place, incident.action] += 1
        return incident

    def _lightened(self, incident: Incident) -> Incident:
        """The incident without its source, pictures, path and fix."""
        culprits = tuple(replace(culprit, excerpt=None, element_map=None) for culprit in incident.culprits[:DETAILED])
        if len(self._shared) > _MAX_DETAILED:
            self._shared.clear()
        earlier = self._shared.setdefault((incident.place, len(culprits)), culprits)
        # A repeat points at an earlier one's strings and stack, or a long run would hold thousands of copies.
        culprits = tuple(
            replace(new, **{name: value for name, value in vars(old).items() if getattr(new, name) == value})
            for new, old in zip(culprits, earlier, strict=True)
        )
        return replace(incident, culprits=earlier if culprits == earlier else culprits, path=(), fix=None, growth=None)

    def install(self, repair: Plan, reports: list[PassReport], incident: Incident) -> bool:
        """Add a repair to the plan. Returns whether it has a site, or a rule at a site, that no earlier one needed."""
        repair = repair.lasting
        new = repair - self.plan
        is_news = bool(new.swapped or new - new.within_passes)  # such as another fault in a function that ran wide
        self.plan |= repair
        for site in repair.sites - self.fingerprints.keys():
            self.fingerprints[site] = fingerprint_of(site)
        origins = {culprit.place: culprit.origin for culprit in reversed(incident.culprits)}
        for site in repair.swapped:
            swap = self.swaps.setdefault(site, Swap(site))
            swap.rules.update(*(report.rules.get(site, ()) for report in reports))
            self.place_of.setdefault(site, origins.get(str(site)) or incident.place)
        return is_news

    def drop(self, sites: set[Site]) -> None:
        """Uninstall these sites."""
        self.plan = self.plan.without(sites)
        for site in sites:
            self.swaps.pop(site, None)
            self.fingerprints.pop(site, None)
