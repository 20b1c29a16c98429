"""Join launches into runs: a resume goes with the launch that wrote its checkpoint, in whichever folder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

from gradguard.dashboard.launches import Launch
from gradguard.dashboard.runs import LoggedRun


@dataclass
class _Group:
    """The launches that make one run, and the folder that the run is named for."""

    folder: str
    launches: list[Launch]


def runs_of(launches: Iterable[Launch]) -> list[LoggedRun]:
    """The runs that these launches make, by folder and then by age."""
    ordered = sorted(launches, key=lambda launch: (launch.id, launch.folder))
    parents = _parents(ordered)
    runs = []
    attempts = Counter[str]()
    for group in sorted(_groups(ordered, parents), key=lambda group: group.folder):
        attempts[group.folder] += 1
        lineage = _lineage(group.launches[-1], parents)
        runs.append(LoggedRun(group.folder, attempts[group.folder], group.launches, lineage))
    return runs


def _groups(ordered: list[Launch], parents: dict[Launch, Launch | None]) -> list[_Group]:
    """Add each launch to its parent's group, or begin a new one with the launches that led to it."""
    groups: list[_Group] = []
    group_of: dict[Launch, _Group] = {}
    for launch in ordered:
        parent = parents[launch]
        if parent and _takes_over(launch, parent, group_of[parent].launches[-1]):
            group = group_of[parent]
            group.launches.append(launch)
        else:
            group = _Group(launch.folder, _lineage(launch, parents))
            groups.append(group)
        group_of[launch] = group
    return groups


def _parents(ordered: list[Launch]) -> dict[Launch, Launch | None]:
    """For each launch, the one that wrote its checkpoint, if that is here."""
    parents: dict[Launch, Launch | None] = {}
    copies: dict[str, list[Launch]] = {}
    last_in: dict[str, Launch] = {}
    for launch in ordered:
        copies.setdefault(launch.id, []).append(launch)
    for launch in ordered:
        if launch.resumes:
            parents[launch] = _nearest(launch, copies.get(launch.resumes.launch, []))
        elif launch.is_resumed:  # it names no origin, so the launch before it in its folder is the best guess
            parents[launch] = last_in.get(launch.folder)
        else:
            parents[launch] = None
        last_in[launch.folder] = launch
    return parents


def _nearest(launch: Launch, copies: list[Launch]) -> Launch | None:
    """The copy of its parent that lies nearest to a launch. A copied or linked folder holds the same launches again."""
    earlier = (copy for copy in copies if copy.id < launch.id)
    return min(earlier, key=lambda copy: _distance(copy.folder, launch.folder), default=None)


def _distance(folder: str, other: str) -> int:
    """How many steps up and down the tree lead from one folder to the other."""
    first, second = ({path, *path.parents} for path in (PurePath(folder), PurePath(other)))
    return len(first ^ second)


def _takes_over(launch: Launch, parent: Launch, latest: Launch) -> bool:
    """Whether a resume goes on with its parent's run, whose newest launch is `latest`.

    A second resume is another try at the run, unless the first finished or still ran. Then it is a branch.
    """
    had_stopped = latest.updated <= launch.began
    return had_stopped and (latest is parent or latest.last_state != "finished")


def _lineage(launch: Launch, parents: dict[Launch, Launch | None]) -> list[Launch]:
    """A launch and those that led to it, oldest first."""
    lineage = [launch]
    while parent := parents[lineage[-1]]:
        lineage.append(parent)
    return lineage[::-1]
