"""Tensors that are wider than the code believes. The type that it believes is their nominal type."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradguard import _torch
from gradguard.monkeypatch import patched
from gradguard.tensors import is_dense, is_dense_float


def widened(dtype: torch.dtype, width: torch.dtype) -> torch.dtype:
    """A float or complex type with at least this width. Any other type, and a float of one byte, stays as it is."""
    is_float = (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1
    return torch.promote_types(dtype, width) if is_float else dtype


class WideValues:
    """The wide tensors of one pass, each marked with its nominal type.

    The mark is on the memory, so views and what a checkpoint saves have it too.
    """

    def __init__(self) -> None:
        self._nominal: WeakKeyDictionary[UntypedStorage, torch.dtype] = WeakKeyDictionary()
        self._tensors: list[weakref.ref[Tensor]] = []
        """Those that must be narrowed if they outlive the pass."""
        self._copies = WeakIdKeyDictionary()
        """For `cast`: a tensor's wider copy, and the versions of both."""
        self._asked = WeakSet[UntypedStorage]()

    def __bool__(self) -> bool:
        return bool(self._nominal)

    def is_wide(self, value: Any) -> bool:
        return is_dense(value) and value.untyped_storage() in self._nominal

    def nominal(self, tensor: Tensor) -> torch.dtype:
        """The type that the code believes it to have. For a tensor that is not wide, its real one."""
        real = self._nominal.get(tensor.untyped_storage()) if is_dense_float(tensor) else None
        if real is None:
            return tensor.dtype
        return real.to_complex() if tensor.is_complex() else real

    def asked_type(self, tensor: Tensor) -> torch.dtype:
        """What `tensor.dtype` gives."""
        if self.is_wide(tensor):
            self._asked.add(tensor.untyped_storage())
        return self.nominal(tensor)

    def was_asked(self, value: Any) -> bool:
        """Whether the code has read its `dtype`, and so may have taken a bound from that type's range."""
        return is_dense(value) and value.untyped_storage() in self._asked

    def mark(self, tensor: Tensor, nominal: torch.dtype) -> Tensor:
        """Note a tensor's nominal type, if that is narrower than its real one. Returns the tensor."""
        if nominal.to_real().itemsize < tensor.dtype.to_real().itemsize:
            self._nominal.setdefault(tensor.untyped_storage(), nominal.to_real())
            self._tensors.append(weakref.ref(tensor))
        return tensor

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The tensor in another real type, with the same nominal one.

        All uses of a tensor share one wider copy, so that their gradients are added before they are rounded.
        """
        gets_a_gradient = tensor.requires_grad and torch.is_grad_enabled()
        if not gets_a_gradient or dtype.itemsize < tensor.dtype.itemsize:
            return self.mark(tensor.to(dtype), self.nominal(tensor))
        copy, versions = self._copies.get(tensor, (None, None))
        if copy is None or copy.dtype != dtype or versions != _torch.versions([tensor, copy]):
            copy = self.mark(tensor.to(dtype), self.nominal(tensor))
            self._copies[tensor] = copy, _torch.versions([tensor, copy])
        return copy

    def marking_new_weights(self) -> AbstractContextManager[object]:
        """A context in which each new parameter is noted, so that it can be narrowed.

        `nn.Parameter(x)` is no torch call, and gives wide memory another owner that may outlive the pass.
        """

        def new(kind: type[nn.Parameter], *args: Any, **kwargs: Any) -> Tensor:
            weight = patch.underneath(kind, *args, **kwargs)
            self._tensors.append(weakref.ref(weight))
            return weight

        patch = patched(nn.Parameter, "__new__", staticmethod(new))
        return patch

    def forget_copies(self) -> None:
        """Drop the shared copies, because weights may change in a way that their versions do not show."""
        self._copies.clear()

    def narrow_survivors(self, read: Callable[[Tensor], Tensor]) -> None:
        """What outlives the pass gets its nominal type: the loss, a hidden state, a buffer that was assigned."""
        self.forget_copies()
        for reference in self._tensors:
            tensor = reference()
            if tensor is not None and self.is_wide(tensor):
                tensor.data = read(tensor).detach().to(self.nominal(tensor))
                if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
                    tensor.grad = tensor.grad.to(tensor.dtype)
        self._tensors.clear()
