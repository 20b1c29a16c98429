"""The tab as one HTML file that needs no server and no network."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from pathlib import Path
from typing import Any

from gradguard.dashboard import assets, views
from gradguard.dashboard.event_files import read_folders
from gradguard.dashboard.launches import launches_in
from gradguard.dashboard.reproducers import Reproducers
from gradguard.dashboard.resumes import runs_of
from gradguard.dashboard.runs import LoggedRun

_START = 'import { render } from "gradguard/report.js"; render();'


def write_html(log_dir: Path, target: Path) -> None:
    """Write the report of all runs under `log_dir`.

    Raises `ValueError` if `log_dir` holds nothing that can be shown, or `target` cannot be written.
    """
    if not log_dir.is_dir():
        raise ValueError(f"{log_dir} is not a directory")
    try:
        page = _page(_content(log_dir))
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from error
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, "utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {target}: {error.strerror}") from error


def _content(log_dir: Path) -> dict[str, Any]:
    """All that the page would otherwise ask the plugin's routes for."""
    folders = read_folders(log_dir)
    for name, folder in folders.items():
        if folder.refusal:
            raise ValueError(f"{log_dir / name} was {folder.refusal}")
    runs = runs_of(launch for name, folder in folders.items() for launch in launches_in(name, folder))
    if not runs:
        what = "only damaged" if folders else "no"
        raise ValueError(f"{log_dir} holds {what} GradGuard event files; training writes them to `gradguard_logs`")
    return {
        "overview": views.overview(folders, runs),
        "runs": {run.id: views.run_view(run) for run in runs},
        "incidents": {run.id: _incidents(run, Reproducers(run, log_dir)) for run in runs},
    }


def _incidents(run: LoggedRun, reproducers: Reproducers) -> list[dict[str, Any]]:
    return [views.incident_view(entry, reproducers) for entry in run.entries]


def _page(content: dict[str, Any]) -> str:
    """The HTML, with the content, the scripts and the style inside it."""
    # A module at a data URL has no folder, so it must import the others by name.
    modules = {
        f"gradguard/{name}": "data:text/javascript;base64," + _base64(text.replace('from "./', 'from "gradguard/'))
        for name, text in assets.scripts().items()
    }
    import_map = json.dumps({"imports": modules})
    allowed = " ".join(map(_hash_source, (import_map, _START)))
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")  # the user's text must not end the script
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src data: {allowed}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>GradGuard report</title>
<!-- The charts are drawn by uPlot. {html.escape(assets.chart_licence(), quote=False)} -->
<style>{assets.style()}</style>
<body>
<noscript>This report needs JavaScript.</noscript>
<script type="application/json" id="content">{data}</script>
<script type="importmap">{import_map}</script>
<script type="module">{_START}</script>
</body>
</html>
"""


def _hash_source(script: str) -> str:
    """What allows an inline script in a content security policy."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{_base64(digest)}'"


def _base64(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
