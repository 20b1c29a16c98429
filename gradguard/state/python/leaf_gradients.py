"""The pieces of Python state that are gradients: those of leaves that the step's optimizer does not hold."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from gradguard import _torch
from gradguard.state.python.pieces import Change, Piece, Place
from gradguard.tensors import is_dense, kept


class LeafGradient(Piece):
    """The gradient of one leaf. Each replay would add to it."""

    __slots__ = ("_copy", "_tensor", "is_copied")

    def __init__(self, owner: Tensor, place: Place, is_copied: bool) -> None:
        self.is_copied = is_copied
        super().__init__(owner, place)

    def again(self) -> Self:
        return type(self)(self.owner, self.place, self.is_copied)

    def again_if_changed(self) -> Self:
        gradient = _gradient_of(self.owner)
        return self if self._holds(gradient, _version_of(gradient)) else type(self)(self.owner, self.place, True)

    def can_undo(self, change: Change) -> bool:
        """Without a copy it can only if the old gradient was absent, or has been replaced.

        A step that clears the gradient first has no use for the old one.
        """
        return self.value is None or self.is_copied or self._tensor() is not change.after.owner.grad

    def restore(self) -> None:
        original = self._tensor()
        if self._copy is None:
            self.owner.grad = original if self.owner.grad is original else None
        elif original is not None and is_dense(original):  # the same tensor, since it may be a view of DDP's bucket
            original.data.copy_(self._copy)
            self.owner.grad = original
        else:
            self.owner.grad = self._copy.to(self.owner.device, copy=True)

    def _read(self) -> Any:
        gradient = _gradient_of(self.owner)
        self._tensor: Callable[[], Tensor | None] = _no_tensor if gradient is None else weakref.ref(gradient)
        self._copy = kept(gradient.detach()) if gradient is not None and self.is_copied else None
        return _version_of(gradient)

    def _differs_from(self, later: Self) -> bool:
        return not self._holds(later._tensor(), later.value)

    def _holds(self, gradient: Tensor | None, version: int | None) -> bool:
        """Whether this is the gradient that it read, at the same version. One that was freed is not a missing one."""
        return version == self.value and gradient is self._tensor() and (gradient is None) == (version is None)


class LateGradient(LeafGradient):
    """The gradient and `requires_grad` of a tensor that the step may yet ask a gradient for, as an attack does."""

    __slots__ = ("_requires_grad",)

    def again_if_changed(self) -> Self:
        is_the_same = self._requires_grad == _asks_for_a_gradient(self.owner)
        return super().again_if_changed() if is_the_same else type(self)(self.owner, self.place, True)

    def restore(self) -> None:
        if self.owner.is_leaf:
            self.owner.requires_grad = self._requires_grad
            super().restore()

    def _read(self) -> Any:
        self._requires_grad = _asks_for_a_gradient(self.owner)
        return super()._read()

    def _differs_from(self, later: Self) -> bool:
        return self._requires_grad != later._requires_grad or super()._differs_from(later)


def _no_tensor() -> None:
    """Stands in for a weak reference where there is no gradient."""
    return None


def _gradient_of(tensor: Tensor) -> Tensor | None:
    """None for what is no leaf.

    An edit in place can make a leaf part of a graph, and torch then warns of a look at its gradient.
    """
    return tensor.grad if tensor.is_leaf else None


def _asks_for_a_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _version_of(gradient: Tensor | None) -> int | None:
    return None if gradient is None else _torch.version(gradient)
