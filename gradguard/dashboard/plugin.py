"""The routes under `/data/plugin/gradguard/`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard import errors, plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response

from gradguard.dashboard import assets, views
from gradguard.dashboard.launches import launches_in
from gradguard.dashboard.records import Folder
from gradguard.dashboard.reproducers import Reproducers
from gradguard.dashboard.runs import LoggedRun
from gradguard.dashboard.store import Store
from gradguard.outputs.event_records import PLUGIN_NAME

_WHILE_THE_LOADER_STARTS = (1, 1, 2, 2, 4, 10, 20)
"""The pauses, in seconds, between the first reads ahead."""


class GradGuardPlugin(TBPlugin):
    """Serves the tab's page, and the JSON that it draws."""

    plugin_name = PLUGIN_NAME

    def __init__(self, context: TBContext) -> None:
        self._provider = context.data_provider
        self._log_dir = Path(context.logdir) if context.logdir else None
        self._stores: dict[str, Store] = {}
        self._store("").read_ahead(_WHILE_THE_LOADER_STARTS)

    def is_active(self) -> bool:
        return False  # TensorBoard activates the tab itself once it has loaded a record

    def frontend_metadata(self) -> FrontendMetadata:
        self._store("").read_ahead()  # someone has opened TensorBoard, and may click the tab next
        return FrontendMetadata(es_module_path="/static/tab.js", tab_name="GradGuard", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        # A route for each file, so that no request names a path.
        files = {f"/static/{name}": _file_route(text, "text/javascript") for name, text in assets.scripts().items()}
        return {
            **files,
            "/static/style.css": _file_route(assets.style(), "text/css"),
            "/runs": _json_route(self._overview),
            "/run": _json_route(lambda request: views.run_view(self._run(request))),
            "/curves": _json_route(self._curves),
            "/incident": _json_route(self._incident),
            "/incidents": _json_route(self._incidents),
        }

    def _overview(self, request: Request) -> dict[str, Any]:
        folders, runs = self._read(request)
        return views.overview(folders, runs.values())

    def _curves(self, request: Request) -> dict[str, Any]:
        first = request.args.get("first", -math.inf, float)
        last = request.args.get("last", math.inf, float)
        return views.curves_view(self._run(request), first, last)

    def _incident(self, request: Request) -> dict[str, Any]:
        run = self._run(request)
        position = request.args.get("position", -1, int)
        if not 0 <= position < len(run.entries):
            raise errors.NotFoundError(f"this run has {len(run.entries)} incidents, and `position` counts from 0")
        return views.incident_view(run.entries[position], Reproducers(run, self._log_dir))

    def _incidents(self, request: Request) -> list[dict[str, Any]]:
        """All of one folder's incidents, as they were stored. Here `run` is TensorBoard's name for the folder."""
        name = _required(request, "run")
        folders, _ = self._read(request)
        if name not in folders:
            raise errors.NotFoundError(f"no run named {name!r} has GradGuard records")
        if refusal := folders[name].refusal:
            raise errors.InvalidArgumentError(f"{name!r} was {refusal}")
        return [record.incident for launch in launches_in(name, folders[name]) for record in launch.incidents]

    def _run(self, request: Request) -> LoggedRun:
        wanted = _required(request, "id")
        _, runs = self._read(request)
        if run := runs.get(wanted):
            return run
        raise errors.NotFoundError(f"no run has the id {wanted!r}")

    def _read(self, request: Request) -> tuple[dict[str, Folder], dict[str, LoggedRun]]:
        store = self._store(plugin_util.experiment_id(request.environ))
        return store.read(plugin_util.context(request.environ))

    def _store(self, experiment: str) -> Store:
        return self._stores.setdefault(experiment, Store(self._provider, experiment))


def _required(request: Request, name: str) -> str:
    """The value of a parameter that the query must have."""
    if name not in request.args:
        raise errors.InvalidArgumentError(f"the query needs `{name}`")
    return request.args[name]


def _json_route(answer: Callable[[Request], Any]) -> Any:
    @Request.application
    def route(request: Request) -> Response:
        # Given a list, `Respond` would first copy all of it in Python.
        return Respond(request, json.dumps(answer(request), separators=(",", ":")), "application/json")

    return route


def _file_route(text: str, content_type: str) -> Any:
    return Request.application(lambda request: Respond(request, text, content_type))
