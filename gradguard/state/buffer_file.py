"""Large buffers that steps leave alone, such as masks and tables, are saved once, to a file, and not on every step."""

from __future__ import annotations

import tempfile
import weakref
import zlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.tensors import is_dense

_LEAST_BYTES = 2**18


@dataclass
class FileEntry:
    """A buffer's value at one version. The file has no name, so it goes when this does."""

    tensor: weakref.ref[Tensor]
    version: int
    checksum: int
    is_finite: bool
    file: IO[bytes]
    is_stale: bool = False
    """Whether the buffer has been edited since, with no new version to show it."""

    def __post_init__(self) -> None:
        weakref.finalize(self, self.file.close)

    def value(self) -> Tensor:
        self.file.seek(0)
        return torch.load(self.file, weights_only=True)

    def holds(self, tensor: Tensor | None) -> bool:
        """Whether this is the same tensor at the same version.

        An edit through `.data`, or by a kernel such as batch norm's, shows only in the checksum.
        """
        return tensor is not None and self.tensor() is tensor and self.version == _torch.version(tensor)


class BufferFile:
    """The large buffers of one model that have not changed since they were saved."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, FileEntry] = {}
        self._seen: set[Hashable] = set()
        """One that is here and has no entry has changed, or could not be saved, and is not tried again."""

    def review(self, buffers: Iterable[tuple[Hashable, Tensor]]) -> None:
        """Save the large ones that are new, and give up for good on any that has changed. Waits for the device."""
        large = {key: buffer for key, buffer in buffers if _is_large(buffer)}
        large = {key: buffer for key, buffer in large.items() if key in self.entries or key not in self._seen}
        values = _on_the_host(large)
        for key, tensor in large.items():
            checksum = _checksum_of(values[key])
            entry = self.entries.get(key)
            if entry is None and (file := _written(values[key])):
                version = _torch.version(tensor)
                is_finite = all_finite(values[key])
                self.entries[key] = FileEntry(weakref.ref(tensor), version, checksum, is_finite, file)
            elif entry and not (entry.checksum == checksum and entry.holds(tensor)):
                entry.is_stale = entry.holds(tensor)
                del self.entries[key]
        self._seen.update(large)


def _on_the_host(buffers: dict[Hashable, Tensor]) -> dict[Hashable, Tensor]:
    # Waiting for each device's last copy is waiting for them all.
    last = {buffer.device: key for key, buffer in buffers.items()}
    return {key: buffer.detach().to("cpu", non_blocking=last[buffer.device] != key) for key, buffer in buffers.items()}


def _is_large(buffer: Tensor) -> bool:
    is_plain = is_dense(buffer) and not (buffer.is_quantized or buffer.is_conj() or buffer.is_neg())
    return is_plain and buffer.nbytes >= _LEAST_BYTES


def _checksum_of(value: Tensor) -> int:
    return zlib.crc32(value.contiguous().view(-1).view(torch.uint8).numpy().data)


def _written(value: Tensor) -> IO[bytes] | None:
    """A temporary file that holds the value, or None if none can be written."""
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        torch.save(value, file)
        file.flush()
    except (OSError, RuntimeError):  # then it is copied on each step, as a small one is
        return None
    return file
