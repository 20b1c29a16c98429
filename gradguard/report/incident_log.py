"""The incident log: one JSON object a line."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path

from gradguard.incident import Incident

FORMAT = 1
FILE_NAME = "incidents.jsonl"


def append(folder: Path, incident: Incident) -> None:
    line = json.dumps({"format": FORMAT, **asdict(incident)}, allow_nan=False) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / FILE_NAME, "ab+") as log:
        if log.tell():
            log.seek(-1, os.SEEK_END)
            if log.read(1) != b"\n":  # a killed run left half a line, which must not take this one with it
                line = "\n" + line
        log.write(line.encode())
