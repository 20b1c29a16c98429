"""Save a value that a search has come upon: as a copy if the allowance covers one, and otherwise as a stamp."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard.state.python.allowance import Allowance
from gradguard.state.python.copies import ArrayCopy, FrameCopy, SparseCopy, TensorCopy
from gradguard.state.python.leaf_gradients import LateGradient, LeafGradient
from gradguard.state.python.pieces import Contents, Piece, Place, Table, Tail
from gradguard.state.python.snapshot import PythonState
from gradguard.state.python.stamps import Stamp
from gradguard.tensors import is_dense

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_BYTES_OF_A_CELL = 8


def save_tensor(
    state: PythonState, allowance: Allowance, tensor: Tensor, place: Place, weights_memory: set[int], is_learning: bool
) -> None:
    """Save its value and its gradient. One that an op with a gradient made, or an inference tensor, is left out."""
    if tensor.layout in _SPARSE and not tensor.requires_grad and not tensor.is_inference():
        return _save_sparse_tensor(state, allowance, tensor, place)
    if tensor.grad_fn is not None or not is_dense(tensor) or tensor.is_quantized or tensor.is_inference():
        return

    if tensor.requires_grad:
        save_gradient(state, allowance, tensor, Place(place, "grad", place.is_on_module))
    elif type(tensor) is Tensor and tensor.is_floating_point():
        state.found.append(LateGradient(tensor, Place(place, "grad", place.is_on_module), True))

    if tensor.data_ptr() in weights_memory:  # another name for a weight, which an optimizer may move
        return
    is_near = place.is_on_module and type(tensor) is Tensor  # a frozen weight is rarely written
    if allowance.always_copies_tensor(tensor.nbytes, place, is_near):
        state.found.append(TensorCopy(tensor, place))
        return
    stamp = Stamp(tensor, place)
    state.uncopied.append(stamp)
    is_copied = is_learning and allowance.copies_tensor_to_learn(tensor.nbytes, place, is_near)
    state.found.append(TensorCopy(tensor, place) if is_copied else stamp)


def _save_sparse_tensor(state: PythonState, allowance: Allowance, tensor: Tensor, place: Place) -> None:
    if place in allowance.written:
        state.found.append(SparseCopy(tensor, place))
        return
    stamp = Stamp(tensor, place)
    state.uncopied.append(stamp)
    state.found.append(stamp)


def save_gradient(state: PythonState, allowance: Allowance, leaf: Tensor, place: Place) -> None:
    is_copied = allowance.copies_gradient(leaf.nbytes, place)
    state.found.append(LeafGradient(leaf, place, is_copied))


def save_array(state: PythonState, allowance: Allowance, values: np.ndarray, place: Place) -> None:
    """An array has no version to stamp. It is listed instead, so that `SourceWrites` can watch for writes to it."""
    state.arrays.append((values, place))
    if allowance.copies_array(values.nbytes, place):
        state.found.append(ArrayCopy(values, place))


def save_frame(state: PythonState, allowance: Allowance, frame: Any, place: Place) -> None:
    """The same for a `DataFrame` or a `Series` of pandas."""
    state.arrays.append((frame, place))
    if allowance.copies_array(frame.size * _BYTES_OF_A_CELL, place):
        state.found.append(FrameCopy(frame, place))


def save_container(state: PythonState, allowance: Allowance, container: Any, place: Place) -> None:
    """Save which items a dict, a list, a deque or a set holds. Of a long list only the end is saved."""
    piece: Piece
    if allowance.copies_container(len(container), place):
        piece = Table(container, place) if isinstance(container, dict) else Contents(container, place)
    else:
        piece = Tail(container, place) if isinstance(container, list) else Stamp(container, place)
        state.uncopied.append(piece)
    state.found.append(piece)
