"""The records that TensorBoard's loader has read, parsed once each."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from tensorboard.context import RequestContext
from tensorboard.data.provider import DataProvider, RunTagFilter

from gradguard.dashboard.launches import Launch, launches_in
from gradguard.dashboard.records import Folder
from gradguard.dashboard.resumes import runs_of
from gradguard.dashboard.runs import LoggedRun
from gradguard.outputs.event_records import LATEST_TAG, PLUGIN_NAME

_TAGS_PER_REQUEST = 5000  # the fast loader's requests and answers are limited in size


@dataclass
class _Cached:
    """What has been read of one folder."""

    latest: bytes = b""
    """The newest record's tag at that time."""
    tags: set[str] = field(default_factory=set)
    folder: Folder = field(default_factory=Folder)
    launches: list[Launch] = field(default_factory=list)


class Store:
    """One experiment's folders and runs. Each read fetches only the records that are new."""

    def __init__(self, provider: DataProvider, experiment: str) -> None:
        self._provider = provider
        self._scope = {"experiment_id": experiment, "plugin_name": PLUGIN_NAME}
        self._cache: dict[str, _Cached] = {}
        self._launches: list[Launch] = []
        self._runs: dict[str, LoggedRun] = {}
        self._lock = threading.Lock()

    def read(self, context: RequestContext) -> tuple[dict[str, Folder], dict[str, LoggedRun]]:
        """Folders by TensorBoard's name for them, and runs by id."""
        with self._lock:
            latest = self._values(context, RunTagFilter(tags=[LATEST_TAG]))
            self._cache = {name: self._cache.get(name) or _Cached() for name in sorted(latest) if latest[name]}
            for name, cached in self._cache.items():
                if cached.latest != latest[name][LATEST_TAG]:
                    self._catch_up(context, name, cached)
                    cached.latest = latest[name][LATEST_TAG]
            launches = [launch for cached in self._cache.values() for launch in cached.launches]
            if launches != self._launches:  # or else the runs stay, with all that they have cached
                self._launches = launches
                self._runs = {run.id: run for run in runs_of(launches)}
            return {name: cached.folder for name, cached in self._cache.items()}, self._runs

    def read_ahead(self, pauses: tuple[float, ...] = (0,)) -> None:
        """Read in the background after each pause. Thousands of records take seconds, which no visit should wait."""

        def read() -> None:
            for seconds in pauses:
                time.sleep(seconds)
                with suppress(Exception):  # the tab's own request will meet the error again, and show it
                    self.read(RequestContext())

        if not self._lock.locked():
            threading.Thread(target=read, name="gradguard-read-ahead", daemon=True).start()

    def _catch_up(self, context: RequestContext, name: str, cached: _Cached) -> None:
        """Fetch and parse the records of one folder that are not cached yet."""
        listing = self._provider.list_tensors(context, run_tag_filter=RunTagFilter(runs=[name]), **self._scope)
        tags = listing.get(name, {}).keys() - {LATEST_TAG}
        if cached.tags - tags:  # the folder was deleted and written anew
            cached.tags = set()
            cached.folder = Folder()
        new = sorted(tags - cached.tags)
        for start in range(0, len(new), _TAGS_PER_REQUEST):
            wanted = RunTagFilter(runs=[name], tags=new[start : start + _TAGS_PER_REQUEST])
            values = self._values(context, wanted).get(name, {})
            cached.folder.add(values.values())
            cached.tags.update(values)
        cached.launches = launches_in(name, cached.folder)

    def _values(self, context: RequestContext, wanted: RunTagFilter) -> dict[str, dict[str, bytes]]:
        """The last value of each tag, by folder."""
        found = self._provider.read_tensors(context, downsample=1, run_tag_filter=wanted, **self._scope)
        return {
            name: {tag: points[-1].numpy.item() for tag, points in tags.items() if points}
            for name, tags in found.items()
        }
