"""Where a run's logs go. They hold training data, weights and source, which no everyday command may publish."""

from __future__ import annotations

import os
import re
from pathlib import Path

FOLDER_NAME = "gradguard_logs"

_IGNORE_FILE = "# GradGuard's logs hold training data, weights and source lines.\n*\n"
_WANDB_RUN = re.compile(r"(offline-)?run-\d{8}_\d{6}-.+")


def log_folder(log_dir: str | os.PathLike[str] | None) -> Path:
    place = os.fspath(log_dir or "").removeprefix("file://").removeprefix("local://")
    if "://" not in place:
        return _outside_wandbs_uploads(Path(place).expanduser().absolute()) / FOLDER_NAME
    # A remote file cannot be appended to, so s3://bucket/run is logged in ./gradguard_logs/s3/bucket/run.
    protocol, _, path = place.rpartition("://")
    host, *folders = re.sub(r"\?[^/]*", "", path).split("/")  # neither a query nor a login: they may hold secrets
    parts = (protocol.rpartition(":")[2], host.rpartition("@")[2], *folders)
    return Path(FOLDER_NAME, *(each for each in parts if each != "..")).absolute()


def _outside_wandbs_uploads(folder: Path) -> Path:
    """Weights & Biases uploads all of a run's `files`, which scripts use as their log directory."""
    real = folder.resolve()  # `wandb/latest-run` is a link
    for each in (real, *real.parents):
        if each.name == "files" and _WANDB_RUN.fullmatch(each.parent.name):
            return each.parent / "local" / real.relative_to(each)
    return folder


def create(folder: Path) -> None:
    """Make a log folder, if need be, and have git ignore it."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (file := folder / ".gitignore").exists():
        file.write_text(_IGNORE_FILE, encoding="utf-8")
