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
_MAX_DIMENSIONS = 200
_MAX_SIZE = 2**63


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
    """An incident as it is logged. JSON primitives only, so that a checkpoint may hold it too."""
    return json.loads(_to_line(incident))


def from_record(record: Mapping[str, Any]) -> Incident:
    """The incident in a record. Raises `ValueError` for anything but an incident in this or an older format."""
    number = record.get("format") if isinstance(record, Mapping) else None
    if not isinstance(number, int):
        raise ValueError("not a GradGuard incident: it has no format number")
    if number > FORMAT:
        raise NewerFormatError(f"the incident has format {number}, and this GradGuard reads up to {FORMAT}: upgrade it")
    try:
        incident = _adapter().validate_python(dict(record))
    except ValidationError as error:
        raise ValueError(f"not a GradGuard incident: {first_problem(error)}") from None
    # Reports multiply a shape out, which for a long list of long numbers takes minutes.
    for shape in (culprit.shape for culprit in incident.culprits):
        if len(shape) > _MAX_DIMENSIONS or not all(0 <= size < _MAX_SIZE for size in shape):
            raise ValueError("not a GradGuard incident: a culprit has a shape that no tensor has")
    return incident


def first_problem(error: ValidationError) -> str:
    """The path of the first bad field, and what is wrong with it. Pydantic's own message would quote the value."""
    problem = error.errors()[0]
    path = ".".join(map(str, problem["loc"]))
    return f"{path}: {problem['msg']}" if path else problem["msg"]


def append(folder: Path, incident: Incident) -> None:
    """Add an incident to a folder's log, in a new file if the present one is full."""
    line = _to_line(incident)
    file = folder / FILE_NAME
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
    path = Path(path)
    log = Log()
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
    """The file's lines. None for one that is too long, of which no more than the limit is ever in memory."""
    with open(file, "rb") as stream:
        while line := stream.readline(MAX_LINE_BYTES + 1):
            if len(line) <= MAX_LINE_BYTES:
                yield from line.splitlines()
                continue
            while line and not line.endswith(b"\n"):
                line = stream.readline(2**20)
            yield None


def without_source(incident: Incident) -> Incident:
    """The incident without any of the user's code. It still names files and lines."""
    culprits = tuple(replace(culprit, expression=None, stack=(), excerpt=None) for culprit in incident.culprits)
    return replace(incident, culprits=culprits, fix=None)


def _to_line(incident: Incident) -> str:
    return json.dumps({"format": FORMAT, **_fields_of(incident)}, allow_nan=False, default=_fields_of) + "\n"


def _fields_of(value: Any) -> dict[str, Any]:
    """A dataclass's fields, without the keyword-only ones that have their default."""
    stored = {}
    for declared in fields(value):
        item = getattr(value, declared.name)
        if not (declared.kw_only and item == declared.default):
            stored[declared.name] = item
    return stored


@cache
def _adapter() -> TypeAdapter[Incident]:
    """The validator, which is built only once something is read."""
    return TypeAdapter(Incident)


def _rotate(folder: Path) -> None:
    """Give the present file the next number, and delete the full files between the first and this one."""
    full = _full_files(folder)
    (folder / FILE_NAME).rename(folder / f"incidents.{max(full, default=0) + 1}.jsonl")
    for file in list(full.values())[1:]:
        file.unlink()


def _full_files(folder: Path) -> dict[int, Path]:
    """Each `incidents.N.jsonl` by its number, oldest first."""
    numbered = [(number, file) for file in folder.iterdir() if (number := _number_of(file))]
    return dict(sorted(numbered))


def _number_of(file: Path) -> int | None:
    match = re.fullmatch(r"incidents\.([0-9]+)\.jsonl", file.name)
    return int(match[1]) if match else None
