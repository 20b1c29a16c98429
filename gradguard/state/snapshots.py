"""Pieces of state that a forward pass changes, such as buffers, and snapshots of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy as shallow_copy
from typing import Protocol

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.state.buffer_file import FileEntry
from gradguard.state.edited_weights import SavedWeight
from gradguard.state.python.snapshot import PythonState
from gradguard.state.structure import Structure
from gradguard.tensors import is_dense, kept


class Saved(Protocol):
    """One piece of state, as it was when this was made."""

    @property
    def key(self) -> Hashable:
        """Equal for two snapshots of the same piece."""

    @property
    def stamp(self) -> Hashable:
        """Differs between two snapshots if the piece was replaced or updated between them."""

    def restore(self) -> None:
        """Put the piece back as it was."""


Slot = tuple[nn.Module, dict[str, Tensor | None], str]
"""Where a buffer is kept: its module, that module's table, and its name."""


class SavedBuffer:
    """One buffer: the tensor that its slot held, and a copy of that tensor's value."""

    __slots__ = ("_table", "_tensor", "_version", "module", "name", "value")
    may_be_finite = True
    """False where it is known without a scan that it was not."""
    is_lost = False
    """Whether it has turned out that `restore` cannot bring the value back."""

    def __init__(self, slot: Slot, tensor: Tensor | None, value: Tensor | None, version: int | None) -> None:
        self.module, self._table, self.name = slot
        self._tensor = tensor
        self.value = value
        self._version = version

    @staticmethod
    def of(slot: Slot, tensor: Tensor | None) -> SavedBuffer:
        if tensor is None:
            return SavedBuffer(slot, None, None, None)
        return SavedBuffer(slot, tensor, kept(tensor.detach()), _torch.version(tensor))

    @property
    def key(self) -> tuple[int, str]:
        return id(self.module), self.name

    @property
    def stamp(self) -> Hashable:
        return id(self._tensor), self._version

    @property
    def current(self) -> Tensor | None:
        """The tensor that is in its slot now."""
        return self._table[self.name] if self.name in self._table else None  # noqa: SIM401 (TorchScript has no `get`)

    @property
    def copy(self) -> Tensor | None:
        """The value, if that is in memory."""
        return self.value

    @property
    def was_finite(self) -> bool:
        return all_finite([self.value])

    def again(self) -> SavedBuffer:
        """The same buffer as it is now."""
        return SavedBuffer.of((self.module, self._table, self.name), self.current)

    def on_host(self) -> SavedBuffer:
        moved = shallow_copy(self)
        moved.value = None if self.value is None else self.value.cpu()
        return moved

    def name_in(self, model: nn.Module) -> str:
        path = next((path for path, module in model.named_modules() if module is self.module), "")
        return f"{path}.{self.name}".lstrip(".")

    def restore(self) -> None:
        self._table[self.name] = self._tensor
        value = self.value
        if self._tensor is None or value is None or self._tensor.is_inference():
            return
        # Through `.data`, so that a graph that saved this buffer stays valid.
        target = self._tensor.data
        if target.layout is torch.strided and target.shape == value.shape and 0 not in target.stride():
            target.copy_(value)
        else:
            self._tensor.data = value.to(target.device, copy=True)


class FiledBuffer(SavedBuffer):
    """A large buffer whose value is in the buffer file.

    `is_checked` says that the file has just been shown to hold the buffer's present value.
    """

    __slots__ = ("_entry", "_is_checked")

    def __init__(self, slot: Slot, tensor: Tensor | None, entry: FileEntry, is_checked: bool) -> None:
        self.module, self._table, self.name = slot
        self._tensor = tensor
        self._entry = entry
        self._version = entry.version
        self._is_checked = is_checked

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        assert self._tensor is not None
        return self._entry.value() if self._may_have_changed() else self._tensor.detach()

    @property
    def was_finite(self) -> bool:
        return self._entry.is_finite

    may_be_finite = was_finite  # the file's entry knows without a scan
    copy = None

    @property
    def is_lost(self) -> bool:  # type: ignore[override]
        return self._entry.is_stale and not self._is_checked

    def on_host(self) -> SavedBuffer:
        return self

    def restore(self) -> None:
        self._table[self.name] = self._tensor
        if self._may_have_changed():
            super().restore()

    def _may_have_changed(self) -> bool:
        """Whether the value must be read from the file.

        A finite edit through `.data` may be older than this snapshot, as a hook's is, and must then stay.
        """
        assert self._tensor is not None
        is_spoiled = self.was_finite and not all_finite([self._tensor])
        return self._is_checked or is_spoiled or not self._entry.holds(self._tensor)


class Snapshot:
    """Pieces of state that are restored together."""

    attributes: PythonState | None = None
    """Modules' plain attributes at the same moment, in a loop whose step record cannot record them."""

    def __init__(self, pieces: Iterable[Saved]) -> None:
        self._pieces = list(pieces)
        self.buffers = [piece for piece in self._pieces if isinstance(piece, SavedBuffer)]

    @property
    def pieces(self) -> list[Saved]:
        return self._pieces

    def changes_since(self, earlier: Snapshot) -> Snapshot:
        """The pieces that are new, or were replaced or updated, since an earlier snapshot."""
        stamps = {piece.key: piece.stamp for piece in earlier._pieces}
        return Snapshot(piece for piece in self._pieces if piece.key not in stamps or stamps[piece.key] != piece.stamp)

    def edits_since(self, earlier: Snapshot) -> Snapshot:
        """Like `changes_since`, with the buffers that were edited through `.data`. It waits for the device."""
        changed = {piece.key for piece in self.changes_since(earlier).pieces}
        copies = {buffer.key: buffer.copy for buffer in earlier.buffers}
        changed.update(buffer.key for buffer in self.buffers if _differ(copies.get(buffer.key), buffer.copy))
        return Snapshot(piece for piece in self._pieces if piece.key in changed)

    def restore(self) -> None:
        for piece in self.pieces:
            piece.restore()

    @contextmanager
    def unedited(self) -> Iterator[None]:
        """Show the weights that a step has since edited or replaced as they were, and as a skip will leave them."""
        saved = [piece for piece in self.pieces if isinstance(piece, SavedWeight)]
        with ExitStack() as stack:
            stack.callback(Snapshot(SavedWeight(piece.weight) for piece in saved).restore)
            Snapshot(saved).restore()
            for piece in self.pieces:
                if isinstance(piece, Structure):
                    stack.enter_context(piece.swapped_in())
            yield


def _differ(old: Tensor | None, new: Tensor | None) -> bool:
    """Whether two copies of a buffer are known to hold other values. NaN equals NaN."""
    old = _torch.local_part(old)
    new = _torch.local_part(new)
    if old is None or new is None or not (is_dense(old) and is_dense(new)):
        return False
    return old.shape != new.shape or not ((old == new) | (old.isnan() & new.isnan())).all()
