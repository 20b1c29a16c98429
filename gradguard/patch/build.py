"""From incidents to a suggested rewrite, or to one unified diff."""

from __future__ import annotations

import ast
import io
import os
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from gradguard.patch.edits import Edit, Editor, on_one_line
from gradguard.patch.helpers import Helper
from gradguard.patch.hunks import hunks
from gradguard.patch.plan import STOPPING_RULES, Planner, Rewrite
from gradguard.patch.source import NoFix, Source
from gradguard.records.incident import Culprit, Fix, Incident, Site

_SHOWN_REWRITES = 3
_FaultKey = tuple[object, ...]


@dataclass
class Patch:
    """A diff for a run's incidents, and why it leaves some of them out."""

    diff: bytes = b""
    """Bytes, because each file's lines are in that file's own encoding."""
    refused: dict[str, tuple[Incident, str]] = field(default_factory=dict)
    """For each place that the diff leaves unfixed, an incident there and the reason."""


def suggest(incident: Incident) -> Fix | None:
    """A rewrite of the user's own expression, or None if only advice can be given."""
    try:
        rewrites = Planner(incident, cache(Source)).rewrites()
        editors = _editors(rewrites)
    except NoFix:
        return None
    code = _shown_code(rewrites, editors)
    try:
        _require_patchable(rewrites, Path.cwd())
        diff = _diff(editors, Path.cwd()).decode(errors="replace")
    except NoFix:
        diff = ""
    parts = (part for rewrite in rewrites for edit in rewrite.edits for part in edit.parts)
    if not any(isinstance(part, Helper) for part in parts):
        return Fix(code, diff)
    # Only a patch shows the helper's definition, and installed packages get none.
    in_own_files = all(source.is_the_users_own for source in editors)
    return Fix(f"{code}  # `gradguard report --patch` adds the helper", diff) if in_own_files else None


def _shown_code(rewrites: Sequence[Rewrite], editors: Mapping[Source, Editor]) -> str:
    """The first few rewritten expressions, on one line. One that lies within another shows as part of that."""
    nodes = {rewrite.node: rewrite.source for rewrite in rewrites}
    outermost = [(node, source) for node, source in nodes.items() if nodes.keys().isdisjoint(source.ancestors(node))]
    shown = [on_one_line(editors[source].text_of(source.span(node))) for node, source in outermost]
    if len(shown) > _SHOWN_REWRITES:
        shown = [*shown[:_SHOWN_REWRITES], "..."]
    return "; ".join(shown)


def build_patch(incidents: Sequence[Incident], root: Path) -> Patch:
    """One diff for every site that can be fixed, with paths relative to `root`."""
    live = {site for incident in incidents for site in _live_sites(incident)}
    distinct = _distinct(incidents)
    inseparable: set[Site] = set()
    while True:  # each refusal may take other incidents' rewrites with it
        builder = _PatchBuilder(root, live, inseparable)
        builder.add(distinct)
        more = {site for incident, _ in builder.unfixed() for site in _widened_together(incident)} - inseparable
        if not more:
            return builder.patch()
        inseparable |= more


def _distinct(incidents: Sequence[Incident]) -> list[Incident]:
    """One incident for each fault and each version of its source.

    Those with an excerpt come first: the others cannot be checked against the source, and mostly repeat them.
    """
    distinct: dict[tuple[object, ...], Incident] = {}
    for incident in sorted(incidents, key=_lacks_an_excerpt):
        excerpts = (culprit.excerpt for culprit in incident.culprits)
        distinct.setdefault((_fault(incident), *excerpts), incident)
    return list(distinct.values())


def _lacks_an_excerpt(incident: Incident) -> bool:
    return not any(culprit.excerpt for culprit in incident.culprits)


class _PatchBuilder:
    """Gathers the rewrites that fit into one diff, and the reasons for the rest. `Planner` explains the sites."""

    def __init__(self, root: Path, live: Container[Site], inseparable: Container[Site]) -> None:
        self._root = root
        self._live = live
        self._inseparable = inseparable
        self._open = cache(Source)
        self._accepted: dict[ast.AST, Rewrite] = {}
        self._fixed: set[_FaultKey] = set()
        self._refused: list[tuple[Incident, str]] = []
        self._diff = b""

    def add(self, incidents: Sequence[Incident]) -> None:
        """Accept or refuse each incident's rewrites.

        Writing the files out is what costs, so it is done for all at once, and by halves only if that fails.
        """
        # Copies, which are kept only if the files can be written.
        accepted = dict(self._accepted)
        fixed = set(self._fixed)
        refused = list(self._refused)
        for incident in incidents:
            try:
                if _fault(incident) not in fixed:
                    accepted |= self._rewrites(incident, accepted)
                    fixed.add(_fault(incident))
            except NoFix as reason:
                refused.append((incident, str(reason)))
        try:
            self._diff = _diff(_editors(list(accepted.values())), self._root)
            self._accepted = accepted
            self._fixed = fixed
            self._refused = refused
        except NoFix as reason:
            if len(incidents) == 1:
                self._refused.append((incidents[0], str(reason)))
            else:
                self.add(incidents[: len(incidents) // 2])
                self.add(incidents[len(incidents) // 2 :])

    def _rewrites(self, incident: Incident, accepted: Mapping[ast.AST, Rewrite]) -> dict[ast.AST, Rewrite]:
        """The incident's rewrites, by node. Raises `NoFix` if one differs from the one already accepted there."""
        rewrites = Planner(incident, self._open, self._live, self._inseparable).rewrites()
        _require_patchable(rewrites, self._root)
        if any(accepted.get(rewrite.node, rewrite).edits != rewrite.edits for rewrite in rewrites):
            raise NoFix("it needs another rewrite than an earlier incident there: apply this patch, then run again")
        return {rewrite.node: rewrite for rewrite in rewrites}

    def unfixed(self) -> list[tuple[Incident, str]]:
        """The refused incidents, with their reasons, unless another incident of the same fault got a rewrite."""
        return [(incident, reason) for incident, reason in self._refused if _fault(incident) not in self._fixed]

    def patch(self) -> Patch:
        patch = Patch(self._diff)
        for incident, reason in self.unfixed():
            patch.refused.setdefault(incident.place, (incident, reason))
        return patch


def _widened_together(incident: Incident) -> set[Site]:
    """The sites of a repair in a wider type, if it had several. A fix of only some could hide the others."""
    sites = {culprit.site for culprit in incident.culprits if culprit.rule == "wider"}
    return sites if len(sites) > 1 else set()


def _live_sites(incident: Incident) -> set[Site]:
    """The sites whose non-finite elements mattered. An op that only passed them on is known by its line alone."""
    sites = {culprit.site for culprit in incident.culprits if _mattered(culprit, incident)}
    if incident.culprits and _mattered(incident.culprits[0], incident):
        sites |= {Site(hop.label, hop.file or "", hop.line or 0) for hop in incident.path if hop.phase == "forward"}
    return sites


def _mattered(culprit: Culprit, incident: Incident) -> bool:
    """Whether a patch that stops the gradient there could have given this step a finite and wrong one."""
    if culprit.emptiness:
        return incident.action == "skipped" or (culprit.rule == "empty" and not culprit.is_only_summed)
    if culprit.rule:
        return culprit.rule not in STOPPING_RULES
    if incident.action == "repaired":
        return any(other.rule not in (None, "empty", *STOPPING_RULES) for other in incident.culprits)
    return incident.action != "observed"  # where no repair was tried, nothing is known


def _fault(incident: Incident) -> _FaultKey:
    """What is equal for incidents that failed at the same sites and were handled alike."""
    return incident.place, incident.action, *((culprit.site, culprit.rule) for culprit in incident.culprits)


def _require_patchable(rewrites: Sequence[Rewrite], root: Path) -> None:
    """Raise `NoFix` unless every rewrite is proven, and in a file of the user's own under `root`."""
    root = root.resolve()
    for rewrite in rewrites:
        if not rewrite.proven:
            raise NoFix("no repair was tried, so the suggested rewrite is unproven")
        if not rewrite.source.is_the_users_own:
            raise NoFix("it is in an installed package")
        if not rewrite.source.path.is_relative_to(root):
            raise NoFix("its file is outside the working directory: run this from a folder above it")


def _editors(rewrites: Sequence[Rewrite]) -> dict[Source, Editor]:
    """An editor for each file, with the edits of all the rewrites in it."""
    edits: dict[Source, list[Edit]] = defaultdict(list)
    for rewrite in rewrites:
        edits[rewrite.source] += rewrite.edits
    if len({source.path for source in edits}) != len(edits):
        raise NoFix("its file was recorded under two names")
    return {source: Editor(source, own) for source, own in edits.items()}


def _diff(editors: Mapping[Source, Editor], root: Path) -> bytes:
    """The unified diff. It has no `diff --git` headers, whose paths would have to start at the repository's top."""
    lines: list[bytes] = []
    for source, editor in sorted(editors.items(), key=lambda item: item[0].path):
        name = source.path.relative_to(root.resolve()).as_posix()
        if not name.isprintable():
            raise NoFix("its file's name cannot stand in a diff")
        if " " in name:
            name += "\t"  # which tells where the name ends
        before = io.BytesIO(source.raw).readlines()
        after = io.BytesIO(editor.edited_file).readlines()
        lines += [
            os.fsencode(f"--- a/{name}\n"),
            os.fsencode(f"+++ b/{name}\n"),
            *hunks(before, after, editor.changes()),
        ]
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
