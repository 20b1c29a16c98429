"""From incidents to a suggested rewrite, or to one unified diff."""

from __future__ import annotations

import ast
import difflib
import io
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from gradguard.incident import Fix, Incident
from gradguard.report.fixes.edits import Edit, Editor, on_one_line
from gradguard.report.fixes.helpers import Helper
from gradguard.report.fixes.plan import Planner, Rewrite, site_of
from gradguard.report.fixes.source import NoFix, Source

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
        editors = {source: Editor(source, edits) for source, edits in _by_source(rewrites).items()}
        for editor in editors.values():
            editor.edited_file()
    except NoFix:
        return None
    nodes = {rewrite.node: rewrite.source for rewrite in rewrites}
    outermost = [(node, source) for node, source in nodes.items() if nodes.keys().isdisjoint(source.ancestors(node))]
    shown = [on_one_line(editors[source].text_of(source.span(node))) for node, source in outermost]
    try:
        _require_patchable(rewrites, Path.cwd())
        diff = _diff(rewrites, Path.cwd()).decode(errors="replace")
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
    patch, open_source = Patch(), cache(Source)
    live = {
        site_of(culprit)
        for incident in incidents
        for culprit in incident.culprits
        if culprit.rule == "dropped" or (culprit.rule is None and _skipped_with_a_finite_loss(incident))
    }
    accepted: dict[ast.AST, Rewrite] = {}
    fixed: set[tuple[object, ...]] = set()
    # Detailed incidents first: the others cannot be checked against the source, and mostly repeat them.
    distinct: dict[tuple[object, ...], Incident] = {}
    for incident in sorted(incidents, key=lambda each: not any(culprit.excerpt for culprit in each.culprits)):
        distinct.setdefault((_fault(incident), *(culprit.excerpt for culprit in incident.culprits)), incident)
    for incident in distinct.values():
        if _fault(incident) in fixed:
            continue
        try:
            rewrites = Planner(incident, open_source, live).rewrites()
            _require_patchable(rewrites, root)
            if any(accepted.get(each.node, each).edits != each.edits for each in rewrites):
                raise NoFix("it needs another rewrite than an earlier incident there: apply this patch, then run again")
            together = accepted | {each.node: each for each in rewrites}
            patch.diff, accepted = _diff(list(together.values()), root), together
            fixed.add(_fault(incident))
        except NoFix as reason:
            patch.refused.setdefault(incident.place, (incident, str(reason)))
    patch.refused = {place: entry for place, entry in patch.refused.items() if _fault(entry[0]) not in fixed}
    return patch


def _skipped_with_a_finite_loss(incident: Incident) -> bool:
    """A gradient dropped wrongly on such a step would leave no sign."""
    return incident.action == "skipped" and "loss" not in incident.symptoms


def _fault(incident: Incident) -> tuple[object, ...]:
    return incident.place, incident.action, *((site_of(each), each.rule) for each in incident.culprits)


def _require_patchable(rewrites: Sequence[Rewrite], root: Path) -> None:
    for rewrite in rewrites:
        if not rewrite.proven:
            raise NoFix("no repair was tried, so the suggested rewrite is unproven")
        if not rewrite.source.is_the_users_own:
            raise NoFix("it is in an installed package")
        if not rewrite.source.path.is_relative_to(root.resolve()):
            raise NoFix("its file is outside the working directory: run this from a folder above it")


def _by_source(rewrites: Sequence[Rewrite]) -> dict[Source, list[Edit]]:
    edits: dict[Source, list[Edit]] = defaultdict(list)
    for rewrite in rewrites:
        edits[rewrite.source] += rewrite.edits
    if len({source.path for source in edits}) != len(edits):
        raise NoFix("its file was recorded under two names")
    return edits


def _diff(rewrites: Sequence[Rewrite], root: Path) -> bytes:
    """Without `diff --git` headers, whose paths would have to start at the top of the repository."""
    lines: list[bytes] = []
    for source, edits in sorted(_by_source(rewrites).items(), key=lambda item: item[0].path):
        name = source.path.relative_to(root.resolve()).as_posix()
        if not name.isprintable():
            raise NoFix("its file's name cannot stand in a diff")
        name += "\t" * (" " in name)  # which tells where the name ends
        before, after = (io.BytesIO(each).readlines() for each in (source.raw, Editor(source, edits).edited_file()))
        old_name, new_name = os.fsencode(f"a/{name}"), os.fsencode(f"b/{name}")
        lines += difflib.diff_bytes(difflib.unified_diff, before, after, old_name, new_name)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
