"""Read GradGuard's records straight from event files, for the HTML report."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import masked_crc32c

from gradguard.dashboard.records import Folder
from gradguard.outputs.event_records import LATEST_TAG, PLUGIN_NAME
from gradguard.outputs.log_folder import FOLDER_NAME

# In the file, an event has its length and that length's checksum before it, and its own checksum after it.
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")


class _Damaged(Exception):
    """Nothing after this point of the file can be trusted, and TensorBoard stops here too."""


def read_folders(log_dir: Path) -> dict[str, Folder]:
    """The folders that hold records, named as TensorBoard names its runs."""
    folders: dict[str, Folder] = {}
    for path in _event_files(log_dir):
        folder = folders.setdefault(path.parent.relative_to(log_dir).as_posix(), Folder())
        known = len(folder.records)
        try:
            folder.add(_records(path))
        except _Damaged:
            # Damage to another logger's file is no concern of this report.
            is_ours = len(folder.records) > known or path.parent.name == FOLDER_NAME
            if is_ours:
                folder.damaged += 1
    return {name: folder for name, folder in folders.items() if folder.records or folder.refusal or folder.damaged}


def _event_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All event files at or below a folder. It follows links, as TensorBoard does, but not round in a circle."""
    real = folder.resolve()
    if real in above:
        return
    for path in sorted(folder.glob("*")):
        if os.path.isdir(path):  # unlike `Path.is_dir`, false for a link that may not be followed
            yield from _event_files(path, above | {real})
        elif "tfevents" in path.name and path.is_file():
            yield path


def _records(path: Path) -> Iterator[bytes]:
    """The JSON of each of the guard's records in one file."""
    for event in _our_events(path):
        for value in Event.FromString(event).summary.value:
            if value.metadata.plugin_data.plugin_name == PLUGIN_NAME and value.tag != LATEST_TAG:
                yield from value.tensor.string_val


def _our_events(path: Path) -> Iterator[bytes]:
    """The events that may hold a record, each checked against its checksum.

    TensorBoard's reader would checksum a logger's gigabytes of images too, in pure Python.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != masked_crc32c(header[:8]):
                raise _Damaged
            if file.tell() + length + _CHECKSUM.size > size:  # still being written, or the run was killed
                return
            event = file.read(length)
            (checksum,) = _CHECKSUM.unpack(file.read(_CHECKSUM.size))
            if LATEST_TAG.encode() in event:
                if checksum != masked_crc32c(event):
                    raise _Damaged
                yield event
