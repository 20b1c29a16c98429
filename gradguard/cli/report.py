"""Print a run's incidents by site, or a patch that fixes them."""

from __future__ import annotations

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradguard.outputs import incident_log, text
from gradguard.outputs.commands import located
from gradguard.outputs.incident_log import Log
from gradguard.patch import build_patch
from gradguard.records.causes import advice_for, cause_of
from gradguard.records.incident import Incident

if TYPE_CHECKING:
    from gradguard.repair.rule import Rules


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="searched recursively for incident logs; or one log file")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON, for scripts")
    output.add_argument("--patch", action="store_true", help="print a unified diff, for `git apply` in this directory")
    output.add_argument("--html", type=Path, metavar="FILE", help="write the dashboard as one file")


def run(arguments: Namespace, parser: ArgumentParser) -> int:
    root = arguments.dir.expanduser()
    try:
        if arguments.html:
            import_module("gradguard.dashboard.export").write_html(root, arguments.html)
            print(f"Wrote {arguments.html}")
            return 0
        logs = _read_logs(root)
    except (OSError, ValueError) as error:
        _note(f"gradguard report: {error}")
        return 1
    for path, log in logs.items():
        _note_what_is_missing(path, log)
    incidents = [incident for log in logs.values() for incident in log.incidents]
    try:
        if arguments.patch:
            _print_patch(incidents)
        elif arguments.json:
            print(json.dumps(_as_json(logs, incidents), indent=2))
        else:
            _print_sites(root, logs)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would flush once more on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _read_logs(root: Path) -> dict[Path, Log]:
    """The logs under a folder, or the one in a file, by path."""
    if not root.exists():
        raise ValueError(f"{root} does not exist")
    paths = incident_log.folders_under(root) if root.is_dir() else [root]
    logs = {path: incident_log.read_log(path) for path in paths}
    if root in logs and root.is_file() and logs[root].damaged_lines and not logs[root].incidents:
        raise ValueError(f"{root} is not an incident log: give the run's directory, or its {incident_log.FILE_NAME}")
    return logs


def _note_what_is_missing(path: Path, log: Log) -> None:
    if log.damaged_lines:
        message = f"{path}: left out {_counted(log.damaged_lines, 'damaged line')}"
        if log.oversized_lines:
            message += f", {log.oversized_lines:,} for being over {incident_log.MAX_LINE_BYTES // 2**20} MB"
        _note(message)
    if log.dropped_files:
        _note(f"{path}: incidents from the middle of the run are missing; they were deleted to bound the log's size")


def _by_site(incidents: list[Incident]) -> dict[str, list[Incident]]:
    """The incidents by site, the most frequent first. An incident is under each site that failed by itself in it."""
    sites = defaultdict(list)
    for incident in incidents:
        for place in incident.places:
            sites[place].append(incident)
    return dict(sorted(sites.items(), key=lambda item: -len(item[1])))


def _seen_from(place: str, incident: Incident) -> Incident:
    """The incident as it concerns one site. Its cause, advice and fix are its first site's, and may not fit another."""
    own = tuple(culprit for culprit in incident.culprits if culprit.origin == place)
    if place == incident.place or not own:
        return incident
    seen = replace(incident, culprits=own, fix=None, advice="")
    if incident.action == "repaired":
        seen = replace(seen, advice=_rules().advise(own))
        if reason := _rules().explain(own):
            seen = replace(seen, reason=reason.text, reason_codes=reason.codes)
    return seen if incident.cause == "divergence" else replace(seen, cause=cause_of(seen))


def _rules() -> Rules:
    from gradguard.repair.rule import Rules  # these load torch, which most reports can do without
    from gradguard.rules import RULES

    return Rules(RULES)


def _print_sites(root: Path, logs: dict[Path, Log]) -> None:
    """Print the report for people: the totals, each site, and the bad samples."""
    incidents = [incident for path, log in logs.items() for incident in _with_present_reproducers(path, log)]
    sites = _by_site(incidents)
    if not sites:
        print(text.printable(f"No incidents under {root}. A run writes its log at its first incident."))
        return
    print(f"{_counted(len(incidents), 'incident')} at {_counted(len(sites), 'site')}, in {_counted(len(logs), 'log')}")
    _print_causes(incidents)
    for place, listed in sites.items():
        _print_site([_seen_from(place, incident) for incident in listed])
    for path, log in logs.items():  # each by itself, since runs may differ in their data
        if indices := _dataset_indices(log):
            print(f"\n== {_counted(len(indices), 'bad sample')} in {text.printable(str(path))}, by dataset index")
            print(f"bad_indices = {{{', '.join(map(str, indices))}}}")


def _print_causes(incidents: list[Incident]) -> None:
    """Print how often each cause occurs, with `unknown` last. Print nothing if no cause is known."""
    known = Counter(incident.cause for incident in incidents if incident.cause != "unknown")
    if not known:
        return
    counts = [f"{count:,} {cause}" for cause, count in known.most_common()]
    if unknown := len(incidents) - known.total():
        counts.append(f"{unknown:,} unknown")
    print(f"Causes: {', '.join(counts)}")


def _print_site(incidents: list[Incident]) -> None:
    """Print one site's heading, and its first incident for each pair of action and cause."""
    actions = Counter(incident.action for incident in incidents)
    first = min(incident.step for incident in incidents)
    last = max(incident.step for incident in incidents)
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    counts = ", ".join(f"{count:,} {action.replace('_', ' ')}" for action, count in actions.items())
    print(f"\n== {text.place_of(incidents[0])}: {counts}; {steps}")
    examples: dict[tuple[str, str], Incident] = {}
    for incident in incidents:
        examples.setdefault((incident.action, incident.cause), incident)
    for example in examples.values():
        print(text.describe(example))


def _dataset_indices(log: Log) -> list[int]:
    """The indices of all the log's bad samples, in order."""
    culprits = (culprit for incident in log.incidents for culprit in incident.culprits)
    return sorted({index for culprit in culprits for index in culprit.dataset_indices})


def _with_present_reproducers(path: Path, log: Log) -> list[Incident]:
    """The log's incidents, each with the reproducer in the log's own folder if there is one."""
    folder = path if path.is_dir() else path.parent
    return [
        replace(incident, reproducer=incident.reproducer and located(incident.reproducer, folder))
        for incident in log.incidents
    ]


def _as_json(logs: dict[Path, Log], incidents: list[Incident]) -> dict[str, Any]:
    return {
        "format": incident_log.FORMAT,
        "logs": [
            {
                "path": str(path),
                "damaged_lines": log.damaged_lines,
                "dropped_files": log.dropped_files,
                "dataset_indices": _dataset_indices(log),
            }
            for path, log in logs.items()
        ],
        "sites": [
            {
                "place": place,
                "actions": Counter(incident.action for incident in here),
                "causes": Counter(incident.cause for incident in here),
                "advice": advice_for(_seen_from(place, here[0])),
                "incidents": [incident_log.to_record(incident) for incident in here],
            }
            for place, here in _by_site(incidents).items()
        ],
    }


def _print_patch(incidents: list[Incident]) -> None:
    """Print the diff, and why it leaves sites out. Only the diff goes to stdout, so that it can be piped."""
    patch = build_patch(incidents, Path.cwd())
    sys.stdout.flush()
    sys.stdout.buffer.write(patch.diff)
    for incident, reason in patch.refused.values():
        _note(f"No patch for {text.place_of(incident)}: {reason}")
        _note(f"  advice: {advice_for(incident)}")
    if not incidents:
        _note("No incidents, so nothing to patch")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _note(message: str) -> None:
    """Print to stderr."""
    print(text.printable(message), file=sys.stderr)
