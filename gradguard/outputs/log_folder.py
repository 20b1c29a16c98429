"""Where a run's logs go. They hold training data, weights and source, which no everyday command may publish."""

from __future__ import annotations

import os
import re
from pathlib import Path

FOLDER_NAME = "gradguard_logs"

_IGNORE_FILE = "# GradGuard's logs hold training data, weights and source lines.\n*\n"
_WANDB_RUN = re.compile(r"(offline-)?run-\d{8}_\d{6}-.+")


def log_folder(log_dir: str | os.PathLike[str] | None) -> Path:
    """The absolute path of the guard's folder for a log directory, which may be a URL. It is always a local one."""
    place = os.fspath(log_dir or "").removeprefix("file://").removeprefix("local://")
    if "://" in place:
        return _in_place_of_remote(place)
    return _outside_wandbs_uploads(Path(place).expanduser().absolute()) / FOLDER_NAME


def _in_place_of_remote(url: str) -> Path:
    """./gradguard_logs/s3/bucket/run for s3://bucket/run, since a remote file cannot be appended to."""
    protocol, _, path = url.rpartition("://")
    host, *folders = re.sub(r"\?[^/]*", "", path).split("/")  # neither a query nor a login: they may hold secrets
    parts = (protocol.rpartition(":")[2], host.rpartition("@")[2], *folders)
    return Path(FOLDER_NAME, *(part for part in parts if part != "..")).absolute()


def _outside_wandbs_uploads(folder: Path) -> Path:
    """Move a folder from a Weights & Biases run's `files`, which are all uploaded, to its `local`."""
    real = folder.resolve()  # `wandb/latest-run` is a link
    for ancestor in (real, *real.parents):
        if ancestor.name == "files" and _WANDB_RUN.fullmatch(ancestor.parent.name):
            return ancestor.parent / "local" / real.relative_to(ancestor)
    return folder


def create(folder: Path) -> None:
    """Make a log folder, if need be, and have git ignore it."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / ".gitignore"
    if not file.exists():
        file.write_text(_IGNORE_FILE, encoding="utf-8")
