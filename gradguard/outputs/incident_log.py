"""The incident log: one JSON object a line, in a folder whose size is bounded."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradguard.outputs import log_folder
from gradguard.records.incident import Incident

FORMAT = 1
FILE_NAME = "incidents.jsonl"
MAX_FILE_BYTES = 16 * 2**20
"""A full file becomes `incidents.N.jsonl`. The first, which has each site's details, and the latest are kept."""
MAX_LINE_BYTES = 64 * 2**20
"""A longer line is damaged. An incident with the most culprits, each 1,000 calls deep, takes half of this."""
_MAX_DIMENSIONS, _MAX_SIZE = 200, 2**63


class NewerFormatError(ValueError):
    """A record written by a later release of GradGuard."""


@dataclass
class Log:
    """What is left of one folder's incidents, oldest first."""

    incidents: list[Incident] = field(default_factory=list)
    damaged_lines: int = 0
    dropped_files: int = 0
    """Full files from the middle of the run that were deleted to bound the size."""
    oversized_lines: int = 0
    """Those of the damaged lines that are over `MAX_LINE_BYTES`."""


def to_record(incident: Incident) -> dict[str, Any]:
    """JSON primitives only, so that a checkpoint may hold it too."""
    return json.loads(_to_line(incident))


def from_record(record: Mapping[str, Any]) -> Incident:
    """Raises `ValueError` for anything but an incident in this or an older format."""
    number = record.get("format") if isinstance(record, Mapping) else None
    if not isinstance(number, int):
        raise ValueError("not a GradGuard incident: it has no format number")
    if number > FORMAT:
        raise NewerFormatError(f"the incident has format {number}, and this GradGuard reads up to {FORMAT}: upgrade it")
    try:
        incident = _adapter().validate_python(dict(record))
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"not a GradGuard incident: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    # Reports multiply a shape out, which for a long list of long numbers takes minutes.
    for shape in (culprit.shape for culprit in incident.culprits):
        if len(shape) > _MAX_DIMENSIONS or not all(0 <= size < _MAX_SIZE for size in shape):
            raise ValueError("not a GradGuard incident: a culprit has a shape that no tensor has")
    return incident


def append(folder: Path, incident: Incident) -> None:
    line, file = _to_line(incident), folder / FILE_NAME
    if len(line) > MAX_LINE_BYTES:
        line = _to_line(without_source(incident))  # only the user's text can be so long, as generated code is
    try:
        if file.stat().st_size >= MAX_FILE_BYTES:
            _rotate(folder)
    except FileNotFoundError:
        log_folder.create(folder)
    with open(file, "ab+") as log:
        if log.tell():
            log.seek(-1, os.SEEK_END)
            if log.read(1) != b"\n":  # a killed run left half a line, which must not take this one with it
                line = "\n" + line
        log.write(line.encode())


def read(path: str | os.PathLike[str]) -> list[Incident]:
    """The incidents in one file, or in all of a log folder's files. A damaged line costs only itself."""
    return read_log(path).incidents


def read_log(path: str | os.PathLike[str]) -> Log:
    """Like `read`, and says what is missing."""
    path, log = Path(path), Log()
    files = [path]
    if path.is_dir():
        full = _full_files(path)
        log.dropped_files = max(full, default=0) - len(full)
        files = [*full.values(), *path.glob(FILE_NAME)]
    for file in files:
        for number, line in enumerate(_lines_of(file), 1):
            try:
                if line is None:
                    log.damaged_lines += 1
                    log.oversized_lines += 1
                elif line.strip():
                    log.incidents.append(from_record(json.loads(line)))
            except NewerFormatError as error:
                raise NewerFormatError(f"{file}:{number}: {error}") from None
            except (ValueError, RecursionError):
                log.damaged_lines += 1
    return log


def folders_under(root: Path) -> list[Path]:
    """Every folder at or below `root` that holds an incident log."""
    logs = (file for file in root.rglob("incidents*.jsonl") if file.name == FILE_NAME or _number_of(file))
    return sorted({file.parent for file in logs})


def _lines_of(file: Path) -> Iterator[bytes | None]:
    """None for a line that is too long, of which no more than the limit is ever in memory."""
    with open(file, "rb") as stream:
        while line := stream.readline(MAX_LINE_BYTES + 1):
            if len(line) <= MAX_LINE_BYTES:
                yield from line.splitlines()
                continue
            while line and not line.endswith(b"\n"):
                line = stream.readline(2**20)
            yield None


def without_source(incident: Incident) -> Incident:
    culprits = tuple(replace(each, expression=None, stack=(), excerpt=None) for each in incident.culprits)
    return replace(incident, culprits=culprits, fix=None)


def _to_line(incident: Incident) -> str:
    return json.dumps({"format": FORMAT, **_fields_of(incident)}, allow_nan=False, default=_fields_of) + "\n"


def _fields_of(value: Any) -> dict[str, Any]:
    named = ((each, getattr(value, each.name)) for each in fields(value))
    return {each.name: item for each, item in named if not (each.kw_only and item == each.default)}


@cache
def _adapter() -> TypeAdapter[Incident]:
    return TypeAdapter(Incident)


def _rotate(folder: Path) -> None:
    full = _full_files(folder)
    (folder / FILE_NAME).rename(folder / f"incidents.{max(full, default=0) + 1}.jsonl")
    for file in list(full.values())[1:]:
        file.unlink()


def _full_files(folder: Path) -> dict[int, Path]:
    return dict(sorted((number, file) for file in folder.iterdir() if (number := _number_of(file))))


def _number_of(file: Path) -> int | None:
    match = re.fullmatch(r"incidents\.([0-9]+)\.jsonl", file.name)
    return int(match[1]) if match else None
