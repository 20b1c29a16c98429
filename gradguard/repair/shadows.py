"""A boolean for each element of a storage, so that views and in-place edits need no rules of their own."""

from __future__ import annotations

import torch
from torch import Tensor


class Shadow:
    """The flags of one tensor's whole storage. A complex element has two, since `view_as_real` can take it apart."""

    def __init__(self, tensor: Tensor, fill: bool) -> None:
        self._word = _word_size(tensor)
        length = tensor.untyped_storage().nbytes() // self._word
        self._flags = torch.full((length,), fill, dtype=torch.bool, device=tensor.device)

    @classmethod
    def of_nonzeros(cls, tensor: Tensor) -> Shadow:
        """One that is set wherever the storage holds no zero."""
        shadow = cls(tensor, False)
        whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
        shadow.write(whole, whole != 0)
        return shadow

    def fits(self, tensor: Tensor) -> bool:
        """Whether it can serve this view of the storage. It cannot if the view's numbers have another width."""
        return _word_size(tensor) == self._word

    def read(self, tensor: Tensor) -> Tensor:
        return self._view(tensor).any(0) if tensor.is_complex() else self._view(tensor)

    def write(self, tensor: Tensor, flags: Tensor | bool) -> None:
        self._view(tensor).copy_(torch.as_tensor(flags))

    def _view(self, tensor: Tensor) -> Tensor:
        """The flags laid out as the tensor is. For a complex one, a first dimension holds the two parts."""
        if not tensor.is_complex():
            return self._flags.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        strides = (1, *(2 * stride for stride in tensor.stride()))
        return self._flags.as_strided((2, *tensor.shape), strides, 2 * tensor.storage_offset())


def _word_size(tensor: Tensor) -> int:
    """The bytes in one real number of it."""
    return tensor.dtype.to_real().itemsize
