"""A boolean for each element of a storage, so that views and in-place edits need no rules of their own."""

from __future__ import annotations

import torch
from torch import Tensor


class Shadow:
    def __init__(self, tensor: Tensor, fill: bool) -> None:
        self._itemsize = tensor.element_size()
        length = tensor.untyped_storage().nbytes() // self._itemsize
        self._flat = torch.full((length,), fill, dtype=torch.bool, device=tensor.device)

    @classmethod
    def of_nonzeros(cls, tensor: Tensor) -> Shadow:
        shadow = cls(tensor, False)
        shadow._flat = tensor.as_strided(shadow._flat.shape, (1,), 0) != 0
        return shadow

    def fits(self, tensor: Tensor) -> bool:
        """False for a view that changes the element size, such as `view_as_real`."""
        return tensor.element_size() == self._itemsize

    def view(self, tensor: Tensor) -> Tensor:
        return self._flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
