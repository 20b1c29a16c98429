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


@dataclass
class Patch:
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
    nodes = {rewrite.node: rewrite.source for rewrite in rewrites}
    outermost = [(node, source) for node, source in nodes.items() if nodes.keys().isdisjoint(source.ancestors(node))]
    shown = [on_one_line(editors[source].text_of(source.span(node))) for node, source in outermost]
    try:
        _require_patchable(rewrites, Path.cwd())
        diff = _diff(editors, Path.cwd()).decode(errors="replace")
    except NoFix:
        diff = ""
    code = "; ".join(shown[:_SHOWN_REWRITES] + ["..."] * (len(shown) > _SHOWN_REWRITES))
    parts = (part for rewrite in rewrites for edit in rewrite.edits for part in edit.parts)
    if not any(isinstance(part, Helper) for part in parts):
        return Fix(code, diff)
    # Only a patch shows the helper's definition, and installed packages get none.
    in_own_files = all(source.is_the_users_own for source in editors)
    return Fix(f"{code}  # `gradguard report --patch` adds the helper", diff) if in_own_files else None


def build_patch(incidents: Sequence[Incident], root: Path) -> Patch:
    """One diff for every site that can be fixed, with paths relative to `root`."""
    live = {site for incident in incidents for site in _live_sites(incident)}
    # Detailed incidents first: the others cannot be checked against the source, and mostly repeat them.
    distinct: dict[tuple[object, ...], Incident] = {}
    for incident in sorted(incidents, key=lambda each: not any(culprit.excerpt for culprit in each.culprits)):
        distinct.setdefault((_fault(incident), *(culprit.excerpt for culprit in incident.culprits)), incident)
    inseparable: set[Site] = set()
    while True:  # each refusal may take other incidents' rewrites with it
        builder = _PatchBuilder(root, live, inseparable)
        builder.add(list(distinct.values()))
        more = {site for incident, _ in builder.unfixed() for site in _widened_together(incident)} - inseparable
        if not more:
            return builder.patch()
        inseparable |= more


class _PatchBuilder:
    def __init__(self, root: Path, live: Container[Site], inseparable: Container[Site]) -> None:
        self._inseparable = inseparable
        self._root, self._live, self._open = root, live, cache(Source)
        self._accepted: dict[ast.AST, Rewrite] = {}
        self._fixed: set[tuple[object, ...]] = set()
        self._refused: list[tuple[Incident, str]] = []
        self._diff = b""

    def add(self, incidents: Sequence[Incident]) -> None:
        """Writing the files out is what costs, so it is done for all at once, and by halves only if that fails."""
        accepted, fixed, refused = dict(self._accepted), set(self._fixed), list(self._refused)
        for incident in incidents:
            try:
                if _fault(incident) not in fixed:
                    accepted |= self._rewrites(incident, accepted)
                    fixed.add(_fault(incident))
            except NoFix as reason:
                refused.append((incident, str(reason)))
        try:
            self._diff = _diff(_editors(list(accepted.values())), self._root)
            self._accepted, self._fixed, self._refused = accepted, fixed, refused
        except NoFix as reason:
            if len(incidents) == 1:
                self._refused.append((incidents[0], str(reason)))
            else:
                self.add(incidents[: len(incidents) // 2])
                self.add(incidents[len(incidents) // 2 :])

    def _rewrites(self, incident: Incident, accepted: Mapping[ast.AST, Rewrite]) -> dict[ast.AST, Rewrite]:
        rewrites = Planner(incident, self._open, self._live, self._inseparable).rewrites()
        _require_patchable(rewrites, self._root)
        if any(accepted.get(each.node, each).edits != each.edits for each in rewrites):
            raise NoFix("it needs another rewrite than an earlier incident there: apply this patch, then run again")
        return {each.node: each for each in rewrites}

    def unfixed(self) -> list[tuple[Incident, str]]:
        return [(incident, reason) for incident, reason in self._refused if _fault(incident) not in self._fixed]

    def patch(self) -> Patch:
        patch = Patch(self._diff)
        for incident, reason in self.unfixed():
            patch.refused.setdefault(incident.place, (incident, reason))
        return patch


def _widened_together(incident: Incident) -> set[Site]:
    """The sites of a repair in a wider type, if it had several. A fix of only some could hide the others."""
    sites = {each.site for each in incident.culprits if each.rule == "wider"}
    return sites if len(sites) > 1 else set()


def _live_sites(incident: Incident) -> set[Site]:
    """Those whose non-finite elements mattered. An op that only passed them on is known by its line alone."""
    sites = {each.site for each in incident.culprits if _mattered(each, incident)}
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
        return any(each.rule not in (None, "empty", *STOPPING_RULES) for each in incident.culprits)
    return incident.action != "observed"  # where no repair was tried, nothing is known


def _fault(incident: Incident) -> tuple[object, ...]:
    return incident.place, incident.action, *((each.site, each.rule) for each in incident.culprits)


def _require_patchable(rewrites: Sequence[Rewrite], root: Path) -> None:
    root = root.resolve()
    for rewrite in rewrites:
        if not rewrite.proven:
            raise NoFix("no repair was tried, so the suggested rewrite is unproven")
        if not rewrite.source.is_the_users_own:
            raise NoFix("it is in an installed package")
        if not rewrite.source.path.is_relative_to(root):
            raise NoFix("its file is outside the working directory: run this from a folder above it")


def _editors(rewrites: Sequence[Rewrite]) -> dict[Source, Editor]:
    edits: dict[Source, list[Edit]] = defaultdict(list)
    for rewrite in rewrites:
        edits[rewrite.source] += rewrite.edits
    if len({source.path for source in edits}) != len(edits):
        raise NoFix("its file was recorded under two names")
    return {source: Editor(source, own) for source, own in edits.items()}


def _diff(editors: Mapping[Source, Editor], root: Path) -> bytes:
    """Without `diff --git` headers, whose paths would have to start at the top of the repository."""
    lines: list[bytes] = []
    for source, editor in sorted(editors.items(), key=lambda item: item[0].path):
        name = source.path.relative_to(root.resolve()).as_posix()
        if not name.isprintable():
            raise NoFix("its file's name cannot stand in a diff")
        name += "\t" * (" " in name)  # which tells where the name ends
        before, after = (io.BytesIO(each).readlines() for each in (source.raw, editor.edited_file))
        lines += [
            os.fsencode(f"--- a/{name}\n"),
            os.fsencode(f"+++ b/{name}\n"),
            *hunks(before, after, editor.changes()),
        ]
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
