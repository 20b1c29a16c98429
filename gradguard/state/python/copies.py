"""The pieces of Python state that copy values: those of tensors, arrays, tables and random generators."""

from __future__ import annotations

import operator
import random
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gradguard import _torch
from gradguard.state.python.pieces import Piece
from gradguard.state.random_streams import state_of
from gradguard.tensors import flattened, kept

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class TensorCopy(Piece):
    """A dense tensor's values, and the memory that it had."""

    __slots__ = ("_memory",)

    def again_if_changed(self) -> Self:
        return self.again() if self._differs_from_tensor(self.owner, self.owner) else self

    def restore(self) -> None:
        # Through `.data`, so that a graph that saved the tensor stays valid.
        self.owner.data = self._memory
        self._memory.copy_(self.value)

    def _read(self) -> Any:
        self._memory = self.owner.data  # which the step may swap for memory that is not ours to write to
        return kept(self._memory)

    def _differs_from(self, later: Self) -> bool:
        return self._differs_from_tensor(later._memory, later.value)

    def _differs_from_tensor(self, memory: Tensor, new: Tensor) -> bool:
        """Whether the memory or the values are others. NaN equals NaN here. Waits for the device."""
        old = self.value
        if (old.shape, old.dtype) != (new.shape, new.dtype) or self._memory.data_ptr() != memory.data_ptr():
            return True
        new = new.to(old.device)
        return not (old.equal(new) or ((old == new) | ((old != old) & (new != new))).all())


class SparseCopy(Piece):
    """A sparse tensor. Its version shows a change."""

    __slots__ = ("_copy",)

    @torch.no_grad()
    def restore(self) -> None:
        self.owner.copy_(self._copy)

    def _read(self) -> Any:
        self._copy = self.owner.detach().clone()
        return [_torch.version(self.owner)]


class Trainable(Piece):
    """Which of a list of weights are frozen."""

    __slots__ = ()

    def restore(self) -> None:
        for weight, flag in zip(self.owner, self.value, strict=True):
            weight.requires_grad = flag

    def _read(self) -> Any:
        return [*map(_REQUIRES_GRAD, self.owner)]


class ArrayCopy(Piece):
    """A NumPy array. It is compared as bytes, so that NaN equals NaN."""

    __slots__ = ()

    def restore(self) -> None:
        self.owner[...] = self.value

    def _read(self) -> Any:
        return self.owner.copy()

    def _differs_from(self, later: Self) -> bool:
        return bool(self.value.tobytes() != later.value.tobytes())


class FrameCopy(Piece):
    """A `DataFrame` or a `Series` of pandas."""

    __slots__ = ()

    def restore(self) -> None:
        self.owner.__setstate__(self.value.copy().__getstate__())  # the one public way to change its rows in place

    def _read(self) -> Any:
        return self.owner.copy()

    def _differs_from(self, later: Self) -> bool:
        return not self.value.equals(later.value)


class PackedCopy(Piece):
    """An `array.array` or a `bytearray`."""

    __slots__ = ()

    def restore(self) -> None:
        self.owner[:] = self.value

    def _read(self) -> Any:
        return self.owner[:]

    def _differs_from(self, later: Self) -> bool:
        return bytes(self.value) != bytes(later.value)


class _Access(NamedTuple):
    """How to get at one kind of generator's state."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


STREAMS: dict[type, _Access] = {
    torch.Generator: _Access(state_of, torch.Generator.set_state),
    random.Random: _Access(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _Access(np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: _Access(
        operator.attrgetter("bit_generator.state"),
        lambda stream, state: setattr(stream.bit_generator, "state", state),
    ),
}


class Stream(Piece):
    """A random generator of the user's own."""

    __slots__ = ()

    def restore(self) -> None:
        STREAMS[type(self.owner)].write(self.owner, self.value)

    def _read(self) -> Any:
        return STREAMS[type(self.owner)].read(self.owner)

    def _differs_from(self, later: Self) -> bool:
        return not all(map(np.array_equal, flattened(self.value), flattened(later.value)))
