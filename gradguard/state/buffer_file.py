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
class Shelved:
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
        """An edit through `.data`, or by a kernel such as batch norm's, shows only in the checksum."""
        return tensor is not None and self.tensor() is tensor and self.version == _torch.version(tensor)


class BufferFile:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Shelved] = {}
        self._seen: set[Hashable] = set()

    def review(self, buffers: Iterable[tuple[Hashable, Tensor]]) -> None:
        """Shelve the large ones that are new, and give up for good on any that has changed. Waits for the device."""
        large = {key: each for key, each in buffers if _is_large(each)}
        large = {key: each for key, each in large.items() if key in self.entries or key not in self._seen}
        # Waiting for each device's last copy is waiting for them all.
        last = {each.device: key for key, each in large.items()}
        values = {key: each.detach().to("cpu", non_blocking=last[each.device] != key) for key, each in large.items()}
        for key, tensor in large.items():
            checksum, entry = _checksum_of(values[key]), self.entries.get(key)
            if entry is None and (file := _written(values[key])):
                version, is_finite = _torch.version(tensor), all_finite(values[key])
                self.entries[key] = Shelved(weakref.ref(tensor), version, checksum, is_finite, file)
            elif entry and not (entry.checksum == checksum and entry.holds(tensor)):
                self.entries.pop(key).is_stale = entry.holds(tensor)
        self._seen.update(large)


def _is_large(buffer: Tensor) -> bool:
    is_plain = is_dense(buffer) and not (buffer.is_quantized or buffer.is_conj() or buffer.is_neg())
    return is_plain and buffer.nbytes >= _LEAST_BYTES


def _checksum_of(value: Tensor) -> int:
    return zlib.crc32(value.contiguous().view(-1).view(torch.uint8).numpy().data)


def _written(value: Tensor) -> IO[bytes] | None:
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        torch.save(value, file)
        file.flush()
    except (OSError, RuntimeError):  # then it is copied on each step, as a small one is
        return None
    return file
